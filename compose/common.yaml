# What the other files extend.
services:
  daemon:
    image: ${CPLANE_IMAGE:-controlplane}
    pull_policy: never
    restart: unless-stopped
    environment:
      # Under /root, where no task can follow.
      CPLANE_SETTINGS: /root/account/compose.toml
    healthcheck:
      test: [CMD, cplane, health]
      interval: 10s
      start_period: 60s

  worker:
    extends: daemon
    command: cplane agent --supervise --drain 5m ${CPLANE_AGENT_FLAGS:-}
    stop_grace_period: 5m15s
    shm_size: ${CPLANE_SHM:-2g}
    volumes:
      # Jobs run in the submitter's folder and under the submitter's uid, so both must be the same in here.
      - ${CPLANE_WORK:-/home}:${CPLANE_WORK:-/home}
      - /etc/passwd:/etc/passwd:ro
      - /etc/group:/etc/group:ro
