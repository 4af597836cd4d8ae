# Trains the quickstart, and serves TensorBoard at http://127.0.0.1:6006.
#   docker compose -f docker/compose.yaml up --build
name: loopprof

x-common: &common
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  volumes:
    - runs:/job/runs

services:
  train:
    <<: *common
    shm_size: 2gb  # loader workers pass batches through shared memory

  tensorboard:
    <<: *common
    # Every interface inside the container, so that the port can be published; outside, loopback only.
    command: [tensorboard, --logdir=runs, --host=0.0.0.0, --port=6006, --load_fast=false]
    ports:
      - "127.0.0.1:6006:6006"

volumes:
  runs:
