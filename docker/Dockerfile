# From the repository's root:
#   docker build -f docker/Dockerfile -t loopprof .
# For a GPU, add:
#   --build-arg BASE=pytorch/pytorch:2.7.0-cuda12.6-cudnn9-runtime
ARG BASE=python:3.12-slim
FROM ${BASE}

# Unless told otherwise, TensorBoard asks a cloud's metadata address for credentials.
ENV NO_GCE_CHECK=true PYTHONUNBUFFERED=1

WORKDIR /src
COPY pyproject.toml README.md constraints.txt ./
COPY composer_loopprof composer_loopprof
RUN python -m pip install --no-cache-dir --constraint constraints.txt ".[composer]"

WORKDIR /job
COPY yamls yamls
RUN useradd --create-home --uid 10001 trainer && mkdir runs && chown trainer . runs
USER 10001

CMD ["loopprof", "train", "yamls/quickstart.yaml"]
