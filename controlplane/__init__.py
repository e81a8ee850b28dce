"""A cluster control plane on RabbitMQ. Each public name is imported when it is first used, to keep commands quick."""
