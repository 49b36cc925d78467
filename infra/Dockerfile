# docker build -f infra/Dockerfile -t tcm-ray:0.1.0 .
# torch's wheels bring CUDA; torch.compile needs a C compiler, and KubeRay's probes need wget.
FROM python:3.14-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*
WORKDIR /app
COPY pyproject.toml README.md LICENSE ./
COPY infra infra
COPY jobs jobs
COPY tcm_ray tcm_ray
RUN pip install --no-cache-dir --constraint infra/constraints.txt '.[wandb]' && useradd --create-home --uid 1000 tcm
USER 1000
ENV TCM_CONFIG=/app/infra/run.yaml RAY_USAGE_STATS_ENABLED=0 RAY_JOB_STOP_WAIT_TIME_S=120
CMD ["tcm", "--help"]
