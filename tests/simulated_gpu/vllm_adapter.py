"""Lets vLLM generate on the simulated GPU, on its CUDA platform and with its GPU model runner.

Its Triton kernels are interpreted, and its compiled ones have PyTorch versions in vllm_kernels.py. Any other compiled
kernel fails as it is launched. This module changes the three settings that the simulation cannot bear.
"""

from functools import partial

import torch

from tests.simulated_gpu import vllm_kernels
from tests.simulated_gpu.build import RUNTIME
from tests.simulated_gpu.dispatcher import operator, stand_in
from tests.simulated_gpu.imports import after_import

# As it starts, vLLM runs a batch of the largest size. An H100's 1,024 sequences would take the interpreter 10 seconds.
MAX_BATCH_TOKENS = 512
MAX_BATCH_SEQUENCES = 32
MAX_CACHE_BYTES = 16 * 2**20


def install():
    for library, kernels in vllm_kernels.BY_LIBRARY.items():
        after_import(library, partial(_replace_kernels, kernels))
    after_import("vllm.distributed.device_communicators.cuda_wrapper", _use_the_simulated_runtime)
    after_import("vllm.engine.arg_utils", _run_eagerly)
    after_import("vllm.engine.arg_utils", _shrink_default_batches)
    after_import("vllm.v1.worker.gpu_worker", _use_part_of_the_cache)


def _replace_kernels(kernels, _library):
    for name, kernel in kernels.items():
        stand_in(name)(partial(_call_by_keyword, operator(name)._schema, kernel))


def _call_by_keyword(schema, kernel, *args, **kwargs):
    names = [argument.name for argument in schema.arguments]
    return kernel(**dict(zip(names, args, strict=False)), **kwargs)


def _use_the_simulated_runtime(cuda_wrapper):
    """torch loads NVIDIA's library by its path as well, and the sleep allocator would take the first in memory."""
    cuda_wrapper.find_loaded_library = lambda _name: RUNTIME


def _run_eagerly(arg_utils):
    """Inductor's kernels and CUDA graphs need a card."""
    create_model_config = arg_utils.EngineArgs.create_model_config

    def create_eager_config(engine_args):
        engine_args.enforce_eager = True
        return create_model_config(engine_args)

    arg_utils.EngineArgs.create_model_config = create_eager_config


def _shrink_default_batches(arg_utils):
    from vllm.usage.usage_lib import UsageContext

    def defaults(_world_size):
        return {UsageContext.LLM_CLASS: MAX_BATCH_TOKENS}, {UsageContext.LLM_CLASS: MAX_BATCH_SEQUENCES}

    arg_utils.EngineArgs.get_batch_defaults = staticmethod(defaults)


def _use_part_of_the_cache(gpu_worker):
    """vLLM fills its cache with zeros, and the host has no room for most of an H100.

    The rest of what vLLM would take is allocated and never used, so the card is as full as a real one, until a sleep.
    """
    measure = gpu_worker.Worker.determine_available_memory

    def determine_available_memory(worker):
        available_bytes = measure(worker)
        unused_bytes = max(available_bytes - MAX_CACHE_BYTES, 0)
        with worker._maybe_get_memory_pool_context("kv_cache"):
            worker.unused_cache = torch.empty(unused_bytes, dtype=torch.uint8, device=worker.device)
        return available_bytes - unused_bytes

    gpu_worker.Worker.determine_available_memory = determine_available_memory
