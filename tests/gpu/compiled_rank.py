"""`python -m tests.gpu.compiled_rank MODEL [lora] [recompute]` prints how compiled passes compare with eager ones.

Inductor writes its real Triton kernels, and Triton's interpreter runs them.
"""

import json
import sys

import torch
import torch.distributed as dist
import triton.language
from torch._inductor.runtime.triton_compat import libdevice

from nrl_api.spec.algorithm import Algorithm
from nrl_api.spec.training import Lora, Training
from nrl_trainer import devices
from nrl_trainer.algorithms.objectives import PolicyGradientObjective
from nrl_trainer.algorithms.registry import AlgorithmFns
from nrl_trainer.backends import packing
from nrl_trainer.backends.fsdp.backend import FsdpBackend
from nrl_trainer.backends.model_state import accumulate_gradients
from nrl_trainer.backends.protocol import BackendConfig, Packing
from tests.simulated_gpu.counters import counting
from tests.support.trainer.batches import groups, samples


def compare(path, options):
    training = Training(maxTokensPerDevice=64, recomputeActivations="recompute" in options)
    lora = Lora(rank=4) if "lora" in options else None
    config = BackendConfig(path, "bfloat16", True, training, lora, packing=Packing.SHARED_PROMPTS)
    backend = FsdpBackend(config)
    fns = AlgorithmFns.load(Algorithm())
    objective = PolicyGradientObjective(Algorithm(), fns.loss, fns.kl, None)

    def gradient_and_launches(seed):
        (micro_batches,) = packing.split(samples(groups(seed)), config, dp_size=1)
        with counting() as counted:
            accumulate_gradients(backend, micro_batches, objective)
        gradient = torch.cat([shard.tensor.flatten() for shard in backend.shards("grad")])
        backend.optimizers[0].zero_grad()
        return gradient, counted.launches.total()

    gradient_and_launches(seed=0)
    first_graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled, compiled_launches = gradient_and_launches(seed=2)
    with torch.compiler.set_stance("force_eager"):
        eager, eager_launches = gradient_and_launches(seed=2)
    return {
        "error": ((compiled - eager).norm() / eager.norm()).item(),
        "launch_share": compiled_launches / eager_launches,
        "graph_breaks": list(torch._dynamo.utils.counters["graph_break"]),
        "graphs": first_graphs,
        "recompiles": torch._dynamo.utils.counters["stats"]["unique_graphs"] - first_graphs,
    }


if __name__ == "__main__":
    for name in ("exp", "log", "rsqrt"):  # The interpreter has no libdevice.
        setattr(libdevice, name, lambda value, name=name: getattr(triton.language, name)(value))
    libdevice.log1p = lambda value: triton.language.log(1 + value)
    devices.prepare_for_training(gpu=True)
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    print(json.dumps(compare(sys.argv[1], sys.argv[2:])))
