"""Runs the benchmarks that are named, or all, and puts their measurements into bench/results.json."""

import importlib
import json
import os
import sys
from pathlib import Path

from bench import plot
from kubectl_nrl.local.job import private_ray

RESULTS = Path(__file__).with_name("results.json")
# Each is imported only if it runs, so that this process takes no memory or time from the others.
BENCHMARKS = {
    "crowd": "crowd:measure",
    "crowd5000": "crowd:five_thousand",
    "reporter": "reporter:measure",
    "step": "training:step",
    "float32": "training:step_in_float32",
    "gsm8k": "training:gsm8k",
    "learning": "training:learning",
    "sft": "training:sft",
    "dpo": "training:dpo",
    "device": "device:measure",
    "streaming": "overlap:slow_tools",
    "staleness": "overlap:final_reward",
    "delta": "overlap:delta_sync",
    "traffic": "traffic:measure",
    "launch": "launch:measure",
    "preflight": "launch:preflight",
    "plugin": "plugin:measure",
    "rollouts": "rollouts:cost",
    "search": "rollouts:search",
    "episodes": "episodes:measure",
    "sandboxes": "sandboxes:measure",
    "curves": "curves:measure",
}


def main(names: list[str]) -> None:
    if unknown := set(names) - BENCHMARKS.keys():
        sys.exit(f"error: there is no benchmark {min(unknown)}; there are {', '.join(BENCHMARKS)}")
    os.environ.update(private_ray())  # Ray reads these as it is imported.
    results = json.loads(RESULTS.read_text()) if names and RESULTS.exists() else {}
    missed = 0
    for name in names or BENCHMARKS:
        module, _, function = BENCHMARKS[name].partition(":")
        results[name] = []
        measure = getattr(importlib.import_module(f"bench.{module}"), function)
        for measurement in measure():
            print(measurement, flush=True)
            results[name].append(measurement.document())
            missed += measurement.met is False
        RESULTS.write_text(json.dumps(results, indent=2) + "\n")
    documents = [document for benchmark in results.values() for document in benchmark]
    RESULTS.with_suffix(".svg").write_text(plot.svg(documents), "utf-8")
    if missed:
        sys.exit(f"error: measurements that miss their targets: {missed}")


if __name__ == "__main__":
    main(sys.argv[1:])
