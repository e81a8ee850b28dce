# A whole cluster on one host. See docs/deployment.md.
name: cplane

x-broker-is-up: &after-broker
  broker:
    condition: service_healthy

services:
  image: # Only built: docker compose build image broker
    profiles: [build]
    image: controlplane
    build: {context: .., dockerfile: compose/Containerfile, target: node, args: [BASE]}

  broker:
    image: controlplane-broker
    build: {context: .., dockerfile: compose/Containerfile, target: broker, args: [BASE]}
    command: cplane-broker run
    restart: unless-stopped
    ports:
      - "${CPLANE_PORT:-5671}:${CPLANE_PORT:-5671}" # TLS only.
    volumes:
      - broker:/var/lib/rabbitmq
      - {type: bind, source: "${CPLANE_ADMIN_DIR:-../cluster}/broker", target: /root/broker, read_only: true, bind: &must-exist {create_host_path: false}}
    healthcheck:
      test: [CMD, cplane-broker, ctl, await_startup, --timeout, "5"]
      interval: 15s
      start_period: 90s

  manager1: &manager
    extends: {file: common.yaml, service: daemon}
    hostname: manager1
    command: cplane serve manager ${CPLANE_SERVE_FLAGS:-}
    depends_on: *after-broker
    volumes:
      - manager1:/var/lib/cplane
      - &manager-account {type: bind, source: "${CPLANE_ADMIN_DIR:-../cluster}/accounts/cplane.manager", target: /root/account, read_only: true, bind: *must-exist}

  manager2:
    <<: *manager
    hostname: manager2
    volumes:
      - manager2:/var/lib/cplane
      - *manager-account

  controller:
    extends: {file: common.yaml, service: daemon}
    hostname: controller
    command: cplane serve controller
    depends_on: *after-broker
    volumes:
      - {type: bind, source: "${CPLANE_ADMIN_DIR:-../cluster}/accounts/cplane.controller", target: /root/account, read_only: true, bind: *must-exist}

  gateway:
    extends: {file: common.yaml, service: daemon}
    hostname: gateway
    command: cplane serve gateway --socket /run/cplane/gateway.sock
    depends_on: *after-broker
    volumes:
      - /run/cplane:/run/cplane
      - /etc/passwd:/etc/passwd:ro
      - {type: bind, source: "${CPLANE_ADMIN_DIR:-../cluster}/accounts/cplane.gateway", target: /root/account, read_only: true, bind: *must-exist}

  worker1: &worker
    extends: {file: common.yaml, service: worker}
    hostname: worker1
    # So that they stop after the workers, which need them to drain.
    depends_on: [broker, manager1, manager2]
    volumes:
      - worker1:/var/lib/cplane
      - {type: bind, source: "${CPLANE_ADMIN_DIR:-../cluster}/accounts/node.worker1", target: /root/account, read_only: true, bind: *must-exist}

  worker2:
    <<: *worker
    hostname: worker2
    volumes:
      - worker2:/var/lib/cplane
      - {type: bind, source: "${CPLANE_ADMIN_DIR:-../cluster}/accounts/node.worker2", target: /root/account, read_only: true, bind: *must-exist}

volumes: {broker: {}, manager1: {}, manager2: {}, worker1: {}, worker2: {}}
