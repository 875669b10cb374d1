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
    """A tensor that Megatron's process has pickled would import Megatron into the test's."""
    return tensor.detach().to("cpu", copy=True).numpy()


def forget_backend(rank):
    """Each gloo group keeps threads that poll, and Megatron makes dozens of groups."""
    rank.release()


def backward(rank, shares, objective):
    rank.model_state._models["policy"].restore(StateGroup.FOR_A_PASS)
    return accumulate_gradients(rank.model_state.policy, shares[rank.model_state.policy.dp_rank], objective)


def backward_of_two_micro_batches(rank, shares, objective):
    """Gives the pass up before the third."""
    policy = rank.model_state.policy
    answers = iter([True, True, False])
    return accumulate_gradients(policy, shares[policy.dp_rank], objective, proceed=answers.__next__)


def backward_with_logits(rank, shares, objective):
    """Also returns the rank's share, and the logits of its part of the vocabulary."""
    from nrl_trainer.backends.megatron import backend

    seen = []
    real = backend.scores

    def spy(hidden, weight, targets, scales, *rest):
        seen.append(_array((hidden @ weight.T).float() * scales[:, None]))
        return real(hidden, weight, targets, scales, *rest)

    with mock.patch.object(backend, "scores", spy):
        return backward(rank, shares, objective), rank.model_state.policy.dp_rank, seen


def backward_in_slices(rank, shares, objective):
    with mock.patch.dict("nrl_trainer.backends.outputs.LOGITS_AT_ONCE", cpu=300, cuda=300):
        return backward(rank, shares, objective)


def bytes_kept_for_backward(rank, shares, objective):
    """Of activations, by the forward pass."""
    sizes = []

    def note(tensor):
        if torch._C._current_graph_task_id() < 0 and not isinstance(tensor, torch.nn.Parameter):
            sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        backward(rank, shares, objective)
    return sum(sizes)


def step(rank):
    return rank.model_state.policy.optimizer_step(1e-3)


def pieces(rank, part, which="policy"):
    backend = rank.model_state._models[which].backend
    return [replace(piece, tensor=_array(piece.tensor)) for piece in backend.shards(part)]


def hold_the_writer(rank):
    """It also gets to write several files."""
    checkpoint_files.FILE_BYTES = 2**16
    rank.gate = threading.Event()
    rank._writer._thread.submit(rank.gate.wait)


def free_the_writer(rank):
    rank.gate.set()


def park(rank, weights):
    """As on a GPU. Returns the bytes that are left of each kind of memory."""
    memory = rank.model_state.policy.memory()
    rank.model_state.offload(weights=weights)
    return {kind: sum(each.untyped_storage().nbytes() for each in tensors) for kind, tensors in vars(memory).items()}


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


def submit_and_pause(replica, requests, tokens):
    """Leaves the engine in the middle of its replies, as a sync may find it."""
    engine_loop = replica.engine_loop
    engine_loop.pause()
    engine_loop.submit({0: requests})
    for _ in range(tokens):
        engine_loop.call(engine_loop._step)


def finish_paused_batch(replica):
    return replica.engine_loop.take_finished(seconds=None)[0]
