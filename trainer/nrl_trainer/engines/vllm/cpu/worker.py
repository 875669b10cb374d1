"""What a worker imports on a CPU, in place of `vllm_transfer` alone."""

from nrl_trainer.engines.vllm import cpu, weight_transfer

cpu.install()
WorkerExtension = weight_transfer.WorkerExtension
