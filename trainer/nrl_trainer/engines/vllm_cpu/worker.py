"""What a worker imports on a CPU, in place of `vllm_transfer` alone."""

from nrl_trainer.engines import vllm_cpu, vllm_transfer

vllm_cpu.install()
Extension = vllm_transfer.Extension
