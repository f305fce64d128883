# On top of compose.yaml: the worker gets this machine's GPUs.
services:
  worker:
    image: nasmith:cuda
    build: {target: cuda, args: {TORCH_INDEX: ""}}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
