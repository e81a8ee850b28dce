"""The Bus on RabbitMQ and in process, and the synchronous client's connection."""
