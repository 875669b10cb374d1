"""Three short runs whose metrics and weights a refactoring must not change.

The last bits depend on the processor and the libraries, so there is a record for each kind of machine. `make record`
writes this machine's: run it before a refactoring. After a deliberate change of the numerics, delete runs.json first.
"""

import hashlib
import json
import platform
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.support.common import tiny_project, tiny_run, write_manifest
from tests.support.example_launching import launch
from tests.support.tool_model import EXAMPLE, tool_model

RECORDS = Path(__file__).with_name("runs.json")


def grpo_on_fsdp(folder):
    """Two ranks with a KL penalty, two mini-batches and an evaluation."""
    manifest = tiny_run(
        algorithm={"kl": {"coefficient": 0.05}, "updates": {"miniBatches": 2}},
        data={"eval": [{"path": "./sums.jsonl"}]},
        evaluation={"everySteps": 2},
        training={"batchSize": 4},
        cluster={"trainer": {"replicas": 2}},
        storage=None,
    )
    return launch(write_manifest(tiny_project(folder) / "run.yaml", manifest), folder / "output")


def grpo_on_megatron_with_vllm(folder):
    """Two pipeline stages, and an engine of its own that gets its weights by broadcast."""
    manifest = tiny_run(
        training={"backend": "megatron", "parallelism": {"pipeline": 2}},
        rollout={"engine": "vllm"},
        cluster={"trainer": {"replicas": 2}, "rollout": {"replicas": 1}},
        storage=None,
    )
    return launch(write_manifest(tiny_project(folder) / "run.yaml", manifest), folder / "output")


def workflow_with_tools(folder):
    """The calculator example, whose episodes have several turns."""
    shutil.copytree(EXAMPLE, folder)
    tool_model(folder / "model")
    settings = ("rollout.maxNewTokens=12", "training.steps=3", "training.batchSize=4", "training.learningRate=0.001")
    return launch(folder / "run.yaml", folder / "output", *settings)


RUNS = {run.__name__: run for run in (grpo_on_fsdp, grpo_on_megatron_with_vllm, workflow_with_tools)}


def environment():
    """What decides the last bits of floating-point results, besides our code."""
    import torch

    return {
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "bfloat16": torch.cpu._is_avx512_bf16_supported(),
        "libraries": {name: version(name) for name in ("torch", "transformers", "vllm", "megatron-core")},
    }


def read_records():
    return json.loads(RECORDS.read_text()) if RECORDS.exists() else []


def without_timings(rows):
    return [{name: value for name, value in row.items() if "Second" not in name and name != "mfu"} for row in rows]


def results(name, folder):
    directory = RUNS[name](folder)
    weights = (directory.model / "model.safetensors").read_bytes()
    return {
        "metrics": without_timings(directory.metrics()),
        "evaluations": without_timings(directory.evaluations()),
        "weightsSha256": hashlib.sha256(weights).hexdigest(),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        runs = {name: results(name, Path(scratch, name)) for name in RUNS}
    records = [record for record in read_records() if record["environment"] != environment()]
    records.append({"environment": environment(), "runs": runs})
    RECORDS.write_text(json.dumps(records, indent=1, sort_keys=True) + "\n")
