"""The worker extension for a CPU. vLLM imports it by name in each worker, which installs the CPU kernels there."""

from nrl_trainer.engines.vllm import cpu, weight_transfer

cpu.install()
WorkerExtension = weight_transfer.WorkerExtension
