# Gives the host's GPUs to its worker: docker compose -f worker.yaml -f gpus.yaml up -d
services:
  worker:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
