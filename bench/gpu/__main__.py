"""The bundle's command. It checks and measures the trainer on this machine's first GPU."""

import argparse
import math
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from bench.gpu.runner import BundlePart, PartRunner

_SECONDS = 465  # Leaves time to clear up within eight minutes.
_TINY_SECONDS_A_PART = 1800  # A simulated GPU is slow.
_BENCHMARKS = ("mfu", "against_transformers", "long_context", "offload", "profile")
MACHINE = BundlePart("machine", "bench.gpu.machine", 120)
_CHECKS = "bench.gpu.backend_checks"
_FSDP_BFLOAT16 = {"backend": "fsdp", "dtype": "bfloat16"}
PARTS = [
    *(
        BundlePart(f"{backend}-{dtype}", _CHECKS, 180, options={"backend": backend, "dtype": dtype}, compiles=False)
        for backend in ("fsdp", "megatron")
        for dtype in ("float32", "bfloat16")
    ),
    BundlePart("compiled-dense", _CHECKS, 180, options=_FSDP_BFLOAT16 | {"only": "tied-recomputed"}),
    BundlePart("compiled-moe", _CHECKS, 180, options=_FSDP_BFLOAT16 | {"only": "moe"}),
    BundlePart("attention", "bench.gpu.attention_checks", 180),
    BundlePart("grpo", "bench.gpu.grpo", 180),
    BundlePart("grpo-offloaded", "bench.gpu.grpo", 180, options={"offload": True}),
    BundlePart("grpo-megatron", "bench.gpu.grpo", 180, options={"backend": "megatron"}),
    BundlePart("grpo-qwen3-0.6b", "bench.gpu.grpo", 180, options={"shape": "qwen3-0.6b"}),
    *(BundlePart(name, f"bench.gpu.benchmarks.{name}", 150, timed=True) for name in _BENCHMARKS),
    BundlePart("grpo-qwen2.5-1.5b", "bench.gpu.grpo", 240, timed=True, options={"shape": "qwen2.5-1.5b"}),
]
# These run only if they are named, since the bundle brings neither vLLM nor FLA.
PARTS_FOR_THE_IMAGE = [
    BundlePart("fp8-dense", "bench.gpu.fp8_rollouts", 400, options={"family": "qwen2"}),
    BundlePart("fp8-moe", "bench.gpu.fp8_rollouts", 400, options={"family": "qwen3_moe"}),
    BundlePart("delta-rule", "bench.gpu.delta_rule_checks", 400),
]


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
