# The trainer, for runs without GPUs. Build from the repository's root.
# vLLM's wheel is a CUDA build, so this image holds the same Python packages as the CUDA one.
ARG BASE=python:3.12-slim-bookworm
FROM ${BASE}
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# reasoning-gym needs a package that has no wheel, and the driver installs an environment's packages.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists

COPY requirements/trainer.txt /tmp/
RUN useradd --uid 1000 --create-home nrl && python -m pip install --no-deps --requirement /tmp/trainer.txt

COPY . /tmp/nrl
RUN python -m pip install --no-deps /tmp/nrl && rm -r /tmp/nrl

USER 1000:1000
RUN ray --version && python -c "import nrl_trainer.attempt, nrl_trainer.backends.fsdp.backend, nrl_trainer.rewards.maths, datasets; \
from nrl_trainer.engines.vllm.cpu import patches; patches.install(); from vllm import LLM" \
    && python -c "from nrl_trainer.backends.megatron import cpu; cpu.install(); import nrl_trainer.backends.megatron.backend"
