"""Stands in for NeMo-RL's run_grpo.py: takes its overrides, joins Ray, prints and saves as it does, and trains nothing.

`+stand_in.steps_a_slot=N` is where `checkpoint_must_save_by` would strike, and `+stand_in.crash=true` ends as the
asynchronous loop has done after an error. `+stand_in.step_seconds=N` slows it down.
"""

import os
import shutil
import sys
import time
from pathlib import Path

import ray

STEPS_AN_EPOCH = 4
EPOCHS = 2
SAVE_PERIOD = 2
KEEP = 2
settings = dict(argument.lstrip("+").split("=", 1) for argument in sys.argv[3:])
folder = Path(settings["checkpointing.checkpoint_dir"].strip('"'))
assert (sys.argv[1], settings["checkpointing.enabled"]) == ("--config", "true")


def banner(kind, at, of):
    print(f"\n{'=' * 25} {kind} {at}/{of} {'=' * 25}")


def saved():
    return sorted(int(path.name.removeprefix("step_")) for path in folder.glob("step_*"))


def save(step):
    (draft := folder / f"tmp_step_{step}").mkdir(parents=True, exist_ok=True)
    draft.rename(folder / f"step_{step}")
    for old in saved()[:-KEEP]:
        shutil.rmtree(folder / f"step_{old}")
    (folder / f"tmp_step_{step + 1}").mkdir(exist_ok=True)  # As a save that was cut short leaves.


ray.init(address="auto", runtime_env={"env_vars": dict(os.environ)}, logging_level="WARNING")
nodes = ray.cluster_resources()["nrl-trainer"]
print(f"Told of {settings['cluster.num_nodes']} nodes, and found {nodes:.0f}")
first = max(saved(), default=0)
for done in range(first, STEPS_AN_EPOCH * EPOCHS):
    epoch, place = divmod(done, STEPS_AN_EPOCH)
    if place == 0 or done == first:
        banner("Epoch", epoch + 1, EPOCHS)
    banner("Step", place + 1, STEPS_AN_EPOCH)
    print("(VllmGenerationWorker pid=1)   • Avg Reward: 99.0000\n\n📊 Validation Results:\n    • Accuracy: 0.5000")
    time.sleep(float(settings.get("stand_in.step_seconds", 0.2)))
    timed_out = done + 1 - first == int(settings.get("stand_in.steps_a_slot", 0))
    if (done + 1) % SAVE_PERIOD == 0 or timed_out:
        save(done + 1)
    print(f"\n📊 Training Results:\n  • Loss: {-done / 100:.4f}\n  • Avg Reward: {(done + 1) / 10:.4f}")
    print("\n⏱️  Timing:\n  • Total step time: 0.20s\n  • generation: 0.10s (50.0%)\n    - E2E (Tokens/sec/gpu): 12.50")
    if "stand_in.crash" in settings:
        print("❌ Error in async loop: the engine died\nAsync GRPO training complete!")
        break
    if timed_out:
        print("Timeout has been reached, stopping training early")
        break
