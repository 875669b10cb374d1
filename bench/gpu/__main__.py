"""The bundle's command. It checks and measures the trainer on this machine's first GPU."""

import argparse
import math
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.gpu.runner import SHARED_GPU_ARGUMENTS, BundlePart, PartRunner
from nrl_operator.manifests.merge import merge

_SECONDS = 465  # Leaves time to clear up within eight minutes.
_TINY_SECONDS_A_PART = 1800  # A simulated GPU is slow.
_CHECK_SECONDS = 240
_BENCHMARKS = ("mfu", "against_transformers", "long_context", "experts", "offload")
MACHINE = BundlePart("machine", "bench.gpu.machine", 120)
_TRANSFORMERS = {"rollout": {"engine": "transformers"}}
_VLLM = {"rollout": {"engineArgs": SHARED_GPU_ARGUMENTS}}
_OFFLOADED = {"training": {"offload": True}}


def _check(name: str, module: str, *, compiles: bool = True, **options: object) -> BundlePart:
    return BundlePart(name, f"bench.gpu.{module}", _CHECK_SECONDS, options=options, compiles=compiles)


def _timed_run(name: str, changes: dict[str, Any]) -> BundlePart:
    return BundlePart(name, "bench.gpu.grpo", 240, timed=True, options={"shape": "qwen2.5-1.5b", "changes": changes})


PARTS = [
    _check("vllm", "grpo", changes=_VLLM),
    _check("vllm-offloaded", "grpo", changes=_VLLM | _OFFLOADED),
    _check("vllm-top-p", "grpo", changes=merge(_VLLM, {"rollout": {"topP": 0.95}})),
    _check("vllm-moe", "grpo", changes=_VLLM | _OFFLOADED, has_experts=True),
    _check(
        "vllm-lora",
        "grpo",
        changes=_VLLM | {"model": {"lora": {}}, "training": {"offload": True, "learningRate": 0.02}},
    ),
    _check("fp8-dense", "fp8_rollouts", family="qwen2"),
    _check("fp8-moe", "fp8_rollouts", family="qwen3_moe"),
    _check("grpo-megatron", "grpo", changes=_TRANSFORMERS | {"training": {"backend": "megatron"}}),
    _check("grpo-offloaded", "grpo", changes=_TRANSFORMERS | _OFFLOADED),
    *(
        _check(f"{backend}-{dtype}", "backend_checks", compiles=False, backend=backend, dtype=dtype)
        for backend in ("fsdp", "megatron")
        for dtype in ("float32", "bfloat16")
    ),
    _check("compiled-dense", "backend_checks", backend="fsdp", dtype="bfloat16", only="tied-recomputed"),
    _check("compiled-moe", "backend_checks", backend="fsdp", dtype="bfloat16", only="moe"),
    _check("attention", "attention_checks"),
    *(BundlePart(name, f"bench.gpu.benchmarks.{name}", 150, timed=True) for name in _BENCHMARKS),
    _timed_run("readme", {}),
    _timed_run("readme-offloaded", _OFFLOADED),
]
# This runs only if it is named, since the bundle does not bring FLA.
PARTS_FOR_THE_IMAGE = [BundlePart("delta-rule", "bench.gpu.delta_rule_checks", 400)]


def main() -> int:
    by_name = {part.name: part for part in (*PARTS, *PARTS_FOR_THE_IMAGE)}
    parser = argparse.ArgumentParser("run", description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument(
        "parts", nargs="*", default=[], help=f"some of {', '.join(by_name)}; by default those for a bare machine"
    )
    parser.add_argument("--tiny", action="store_true", help="shrink every part, for a simulated GPU")
    parser.add_argument("--seconds", type=float, help=f"the limit for all parts together; {_SECONDS} unless --tiny")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.parts if name not in by_name]:
        parser.error(f"there is no part {unknown[0]}; there are {', '.join(by_name)}")
    if not arguments.output.parent.is_dir():
        parser.error(f"there is no folder {arguments.output.parent} for the output; make it first")

    named_parts = [by_name[name] for name in dict.fromkeys(arguments.parts)]
    parts = [MACHINE, *(named_parts or PARTS)]
    if arguments.tiny:
        parts = [replace(part, seconds=_TINY_SECONDS_A_PART) for part in parts]
    seconds = arguments.seconds or (math.inf if arguments.tiny else _SECONDS)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the parts end with this process.
    with tempfile.TemporaryDirectory(prefix="nrl-gpu-", ignore_cleanup_errors=True) as folder:
        passed = PartRunner(arguments.output, Path(folder), tiny=arguments.tiny, seconds=seconds).run(parts)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
