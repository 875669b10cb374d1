"""What tests run inside a rank or an engine. The first argument is the actor."""

import ctypes
import os
import re
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from nrl_trainer.backends import checkpoint_files
from nrl_trainer.backends.model_state import accumulate_gradients
from nrl_trainer.backends.offloadable_model import StateGroup


def _array(tensor):
    """Copies a tensor to NumPy. One that Megatron's process has pickled would import Megatron into the test's."""
    return tensor.detach().to("cpu", copy=True).numpy()


def forget_backend(rank):
    """Frees the rank's models. Each gloo group keeps threads that poll, and Megatron makes dozens of groups."""
    rank.release()


def backward(rank, micro_batches_by_dp_rank, objective):
    rank.model_state._models["policy"].restore(StateGroup.FOR_A_PASS)
    return accumulate_gradients(
        rank.model_state.policy, micro_batches_by_dp_rank[rank.model_state.policy.dp_rank], objective
    )


def backward_of_two_micro_batches(rank, micro_batches_by_dp_rank, objective):
    """Gives the pass up before the third."""
    policy = rank.model_state.policy
    decisions = iter([True, True, False])
    return accumulate_gradients(policy, micro_batches_by_dp_rank[policy.dp_rank], objective, proceed=decisions.__next__)


def backward_with_logits(rank, micro_batches_by_dp_rank, objective):
    """Also returns the rank's `dp_rank`, and the logits of its part of the vocabulary."""
    from nrl_trainer.backends.megatron import backend

    logits = []
    original = backend.logprobs_and_entropies

    def spy(hidden, weight, targets, scales, *rest):
        logits.append(_array((hidden @ weight.T).float() * scales[:, None]))
        return original(hidden, weight, targets, scales, *rest)

    with mock.patch.object(backend, "logprobs_and_entropies", spy):
        return backward(rank, micro_batches_by_dp_rank, objective), rank.model_state.policy.dp_rank, logits


def backward_in_slices(rank, micro_batches_by_dp_rank, objective):
    with mock.patch.dict("nrl_trainer.backends.outputs.LOGITS_AT_ONCE", cpu=300, cuda=300):
        return backward(rank, micro_batches_by_dp_rank, objective)


def bytes_kept_for_backward(rank, micro_batches_by_dp_rank, objective):
    """The bytes of activations that the forward pass keeps."""
    sizes = []

    def record(tensor):
        if torch._C._current_graph_task_id() < 0 and not isinstance(tensor, torch.nn.Parameter):
            sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        backward(rank, micro_batches_by_dp_rank, objective)
    return sum(sizes)


def step(rank):
    return rank.model_state.policy.optimizer_step(1e-3)


def shards(rank, kind, role="policy"):
    backend = rank.model_state._models[role].backend
    return [replace(shard, tensor=_array(shard.tensor)) for shard in backend.shards(kind)]


def hold_the_writer(rank):
    """Blocks the checkpoint's writer until `free_the_writer`, and has it write several files."""
    checkpoint_files.FILE_BYTES = 2**16
    rank.gate = threading.Event()
    rank._writer._thread.submit(rank.gate.wait)


def free_the_writer(rank):
    rank.gate.set()


def offload(rank, weights):
    """Offloads as on a GPU, and returns the bytes that are left of each kind of memory."""
    memory = rank.model_state.policy.memory()
    rank.model_state.offload(weights=weights)
    return {
        kind: sum(tensor.untyped_storage().nbytes() for tensor in tensors) for kind, tensors in vars(memory).items()
    }


def vllm_batch_limit(replica):
    llm = getattr(replica.engine_loop.engine, "_llm", None)
    return llm and llm.llm_engine.vllm_config.scheduler_config.max_num_seqs


def has_imported(_, module):
    return module in sys.modules


def _status_bytes(name):
    return int(re.search(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def reset_peak(_):
    """Returns the memory in use. Freed memory goes back to the system first, or it would hide what is taken next."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _status_bytes("VmRSS")


def peak(_):
    return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else _status_bytes("VmHWM")


def hang(_):
    time.sleep(3600)


def die_in(replica, method):
    setattr(replica.engine_loop.engine, method, lambda *_: os._exit(1))


def raise_in(replica, method):
    setattr(replica.engine_loop.engine, method, mock.Mock(side_effect=RuntimeError("a worker is gone")))


def engine_weights(replica):
    """Returns the bytes of each parameter of the engine's first worker."""

    def read(model):
        return {name: _array(weight.flatten().view(torch.uint8)).tobytes() for name, weight in model.named_parameters()}

    engine = replica.engine_loop.engine
    if hasattr(engine, "_llm"):
        return replica.engine_loop.call(engine._llm.apply_model, read)[0]
    return read(engine._model)


def negate_after_loading(replica, name):
    """Gives the transformers engine a loader that computes with a parameter in place, as some of vLLM's do."""
    engine = replica.engine_loop.engine

    def load(weights):
        names = engine._load_weights(weights)
        if name in names:
            engine._synced_weights[name].neg_()
        return names

    engine._receiver._load_weights = load


def submit_and_pause(replica, requests, tokens):
    """Leaves the engine in the middle of its completions, as a sync may find it."""
    engine_loop = replica.engine_loop
    engine_loop.pause()
    engine_loop.submit({0: requests})
    for _ in range(tokens):
        engine_loop.call(engine_loop._step)


def finish_paused_batch(replica):
    return replica.engine_loop.take_finished(seconds=None)[0]
