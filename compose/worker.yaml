# One worker on the host's own network, so that ranks on other hosts can reach its ranks. See docs/deployment.md.
name: cplane-worker

services:
  image: # Only built: docker compose -f worker.yaml build image
    profiles: [build]
    image: controlplane
    build: {context: .., dockerfile: compose/Containerfile, target: node, args: [BASE]}

  worker:
    extends: {file: common.yaml, service: worker}
    network_mode: host
    environment:
      CPLANE_SETTINGS: /root/account/settings.toml
    volumes:
      - worker:/var/lib/cplane
      - type: bind
        source: ${CPLANE_ACCOUNT:-/etc/controlplane/node}
        target: /root/account
        read_only: true
        bind: {create_host_path: false}

volumes: {worker: {}}
