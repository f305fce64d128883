# From the repository's root: docker build -f docker/Dockerfile --target cpu -t nasmith:cpu .

FROM python:3.11-slim-bookworm AS base
# KubeRay's probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
# With that file in HOME, a Ray that KubeRay starts does not query cloud metadata addresses.
RUN useradd --create-home --uid 1000 nasmith \
    && echo '{}' > /home/nasmith/ray_bootstrap_config.yaml \
    && install -d -o nasmith -g nasmith -m 700 /srv/nasmith
ENV PIP_NO_CACHE_DIR=1 \
    PIP_CONSTRAINT=/opt/constraints.txt \
    NASMITH_HOME=/srv/nasmith \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled
COPY constraints.txt /opt/
# Without the index of PyTorch's CPU wheels, x86 gets the CUDA ones. They work too, but are several GB larger.
ARG TORCH_INDEX=
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch torchvision
RUN --mount=type=bind,target=/source pip install /source
USER 1000
WORKDIR /home/nasmith
EXPOSE 8470
CMD ["nasmith", "serve", "--host", "0.0.0.0"]

# PyTorch's default wheels bring their own CUDA libraries, and the container runtime adds the driver.
FROM base AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM base AS cpu
ENV NASMITH_GPUS=0
