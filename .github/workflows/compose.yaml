name: compose

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  cluster:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      COMPOSE_FILE: compose/compose.yaml
      CPLANE_BROKER: unix:/run/cplane/gateway.sock
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Start the cluster as the manual says
        run: |
          pip install .
          cplane admin init --compose compose/compose.yaml
          cplane admin add-node worker1 worker2
          docker compose build image broker
          docker compose up -d --wait
      - name: Run an MPI job and the example pipeline
        run: compose/smoke.sh
      - name: A task outlives its agent, and stopping a worker drains it
        run: |
          job=$(cplane submit -w worker1 sleep 20)
          docker compose kill -s HUP worker1
          sleep 5
          docker compose stop worker1
          cplane wait "$job"
      - name: Add an account to the running broker, and revoke it
        run: |
          CPLANE_SETTINGS=$(cplane admin add-user visitor)/settings.toml
          env -u CPLANE_BROKER CPLANE_SETTINGS="$CPLANE_SETTINGS" cplane status
          cplane admin revoke visitor
      - if: failure()
        run: docker compose logs

  integration:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - run: docker compose -f compose/tests.yaml run --build --rm tests
