# The same on a GPU.
#   docker compose -f docker/compose.yaml -f docker/compose.cuda.yaml up --build
services:
  train:
    build: &cuda
      args:
        BASE: pytorch/pytorch:2.7.0-cuda12.6-cudnn9-runtime
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  tensorboard:
    build: *cuda  # it needs no GPU, but so shares the trainer's layers
