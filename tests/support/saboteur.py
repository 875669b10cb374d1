"""A reward that injects faults from within a run. Tests copy it into their project, and leave orders in a folder.

There is no GPU here, so its faults are the exceptions that PyTorch would raise. All others are real.
"""

import gc
import os
import random
import signal
import time
from pathlib import Path


def reward(completions, **_):
    orders = Path(os.environ["ORDERS"])
    for order in sorted(orders.glob("do-*")):
        if order.read_text() != "always":
            order.unlink()
        globals()[order.name.removeprefix("do-")]()
    while (orders / "hold").exists():
        time.sleep(0.1)
    if (orders / "slowly").exists():
        time.sleep(1)
    # The noise needs the random state to come back, and keeps the gradient from dying out.
    return [sum(letter in "aeiou" for letter in text) / 8 + random.random() / 4 for text in completions]


def _run():
    gc.unfreeze()  # The driver hides from the collector what existed before its first step.
    return next(
        candidate
        for candidate in gc.get_objects()
        if type(candidate).__name__ == "Run" and hasattr(candidate, "learner")
    )


def _in_last_rank(act):
    _run().learner.train_group.workers[-1].__ray_call__.remote(act)


def _instead_of_backward(act):
    _in_last_rank(lambda rank: setattr(rank.model_state.policy, "run_pass", lambda *_, **__: act()))


def kill_driver():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze_driver():
    os.kill(os.getpid(), signal.SIGSTOP)


def kill_rank():
    _instead_of_backward(lambda: os.kill(os.getpid(), signal.SIGKILL))


def hang_rank():
    def waiting_for_nobody():
        time.sleep(3600)

    _instead_of_backward(waiting_for_nobody)


def hang_reward():
    time.sleep(3600)


def break_reward():
    raise RuntimeError("the grader is down")


def fill_host_memory():
    _instead_of_backward(lambda: [b"x" * 2**26 for _ in range(128)])


def fill_gpu_memory():
    def allocate():
        import torch

        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")

    _instead_of_backward(allocate)


def break_gpu():
    def launch():
        import torch

        raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")

    _instead_of_backward(launch)


def poison_weights():
    _in_last_rank(lambda rank: [shard.tensor.fill_(float("nan")).shape for shard in rank.model_state.policy.shards()])


def slow_disk():
    """Each save takes 45 s more."""

    def slow_down(_):
        from nrl_api.storage import fs

        flush = fs.flush
        seen = set()

        def slow_flush(path):
            if path.suffix == ".distcp" and path.parent not in seen:
                seen.add(path.parent)
                time.sleep(45)
            flush(path)

        fs.flush = slow_flush

    _in_last_rank(slow_down)


def endless_generation():
    def slow_down(replica):
        replica.engine_loop.engine.step = lambda: time.sleep(0.1) or {}

    for replica in _run().rollouts.engines:
        replica.__ray_call__.remote(slow_down)


def kill_engine_in_a_sync():
    def arm(replica):
        replica.engine_loop.engine.update_weights = lambda _: os.kill(os.getpid(), signal.SIGKILL)

    _run().rollouts.engines[-1].__ray_call__.remote(arm)


def kill_engine_while_it_generates():
    def arm(replica):
        replica.engine_loop.engine.step = lambda: os.kill(os.getpid(), signal.SIGKILL)

    _run().rollouts.engines[0].__ray_call__.remote(arm)


def _set_seconds_per_completion(seconds):
    """Has each engine work that much longer for a completion, without using a core."""

    def slow_down(replica):
        engine = replica.engine_loop.engine

        def step():
            completions = type(engine).step(engine)
            time.sleep(seconds * len(completions))
            return completions

        engine.step = step

    for replica in _run().rollouts.engines:
        replica.__ray_call__.remote(slow_down)


def slow_generation():
    _set_seconds_per_completion(0.2)


def quick_generation():
    _set_seconds_per_completion(0)
    time.sleep(4)  # Beside this wait for the reward, generating takes no time.
