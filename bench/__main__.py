"""Runs the benchmarks that are named, or all, and adds their figures to bench/results.json."""

import json
import sys
from pathlib import Path

from bench import curves, step

BENCHMARKS = {"step": step.measure, "curves": curves.measure}
_RESULTS = Path(__file__).with_name("results.json")


def main(names: list[str]) -> None:
    if unknown := set(names) - BENCHMARKS.keys():
        sys.exit(f"error: there is no benchmark {min(unknown)}; there are {', '.join(BENCHMARKS)}")
    results = json.loads(_RESULTS.read_text()) if names and _RESULTS.exists() else {}
    for name in names or BENCHMARKS:
        results[name] = BENCHMARKS[name]()
        _RESULTS.write_text(json.dumps(results, indent=2) + "\n")
    if "curves" in (names or BENCHMARKS) and (short := curves.short_of_the_target(results["curves"])):
        sys.exit(f"error: the reward rose by less than {curves.TARGET} with {', '.join(short)}")


if __name__ == "__main__":
    main(sys.argv[1:])
