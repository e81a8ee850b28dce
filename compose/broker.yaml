# A RabbitMQ for a cluster on one machine: docker compose -f compose/broker.yaml up -d
# Then: export CPLANE_BROKER=amqp://guest:guest@localhost
services:
  broker:
    image: rabbitmq:4
    hostname: broker # RabbitMQ files its data under its host name.
    restart: unless-stopped
    ports:
      - "127.0.0.1:5672:5672"
    volumes:
      - broker:/var/lib/rabbitmq
volumes:
  broker:
