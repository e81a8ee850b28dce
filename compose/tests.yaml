# The integration tests against a broker in a container: docker compose -f compose/tests.yaml run --build --rm tests
# The two share a network that has only loopback, because the tests' accounts have well-known passwords.
name: cplane-tests

services:
  broker:
    image: controlplane-broker
    build: {context: .., dockerfile: compose/Containerfile, target: broker, args: [BASE]}
    command: cplane-broker run
    network_mode: none
    volumes:
      - ../tests/support/container-broker:/root/broker:ro
    healthcheck:
      test: [CMD, cplane-broker, ctl, await_startup, --timeout, "5"]
      interval: 5s
      start_period: 90s

  tests:
    image: controlplane-tests
    build: {context: .., dockerfile: compose/Containerfile, target: tests, args: [BASE]}
    command: /opt/cplane/bin/pytest tests/integration
    network_mode: service:broker
    init: true
    shm_size: 1g
    environment:
      CPLANE_TEST_BROKER: amqp://guest:guest@127.0.0.1:5672/%2F
    depends_on:
      broker:
        condition: service_healthy
