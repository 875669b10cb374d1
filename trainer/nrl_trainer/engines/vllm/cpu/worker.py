"""The worker extension for a CPU. vLLM imports it by name in each worker, which installs the CPU kernels there."""

from nrl_trainer.engines.vllm import weight_transfer
from nrl_trainer.engines.vllm.cpu import patches

patches.install()
WorkerExtension = weight_transfer.WorkerExtension
