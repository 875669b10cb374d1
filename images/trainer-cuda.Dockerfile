# The trainer, for runs with GPUs. Build from the repository's root.
# A devel base, because vLLM compiles kernels as it starts. Its CUDA version is that of the pinned torch.
ARG BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04
FROM ${BASE}
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/nrl/bin:${PATH}

# Ubuntu's images have a user 1000 already.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libibverbs1 ibverbs-providers make python3-dev python3-venv \
    && rm -r /var/lib/apt/lists \
    && (getent passwd 1000 || useradd --uid 1000 --create-home nrl) \
    && python3 -m venv /opt/nrl

# Transformer Engine's bindings compile against the torch, cuDNN and NCCL that the first command installs.
COPY requirements/cuda.txt /tmp/
RUN grep -v '^transformer-engine-torch=' /tmp/cuda.txt | python -m pip install --no-deps --requirement /dev/stdin
RUN nvidia=$(python -c "import sysconfig; print(sysconfig.get_path('purelib'))")/nvidia \
    && CPATH=$nvidia/cudnn/include:$nvidia/nccl/include NVTE_PYTORCH_FORCE_BUILD=TRUE \
    python -m pip install --no-deps --no-build-isolation --constraint /tmp/cuda.txt transformer-engine-torch

# The kernels that each engine would otherwise download or compile as it starts. They come from FlashInfer's own server.
# `vllm download-kernels` runs the same command, but fails on a machine without a GPU.
ARG DOWNLOAD_KERNELS=true
RUN if [ "${DOWNLOAD_KERNELS}" != false ]; then python -m flashinfer download-kernels; fi

COPY . /tmp/nrl
RUN python -m pip install --no-deps /tmp/nrl && rm -r /tmp/nrl

USER 1000:1000
RUN ray --version && python -c "import nrl_trainer.attempt, nrl_trainer.backends.fsdp.backend, nrl_trainer.rewards.maths, datasets; \
import nrl_trainer.engines.vllm.engine, vllm"
# The build has no driver, so its stub stands in. torch comes first, or the base's older cuBLAS and NCCL are loaded.
RUN mkdir /tmp/stub && ln -s /usr/local/cuda/lib64/stubs/libcuda.so /tmp/stub/libcuda.so.1 \
    && LD_LIBRARY_PATH=/tmp/stub:$LD_LIBRARY_PATH python -c "import torch, transformer_engine.pytorch; \
from nrl_trainer.backends.megatron import backend, layers; assert layers.HAVE_TE" \
    && rm -r /tmp/stub
