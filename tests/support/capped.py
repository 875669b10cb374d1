"""Runs the plugin under the caps within which it promises to refuse input that is past a limit."""

import subprocess
import sys

SECONDS = 5
BYTES = 10**9
# A process of its own measures, since a child's peak memory begins at that of its parent.
_MEASURE = f"""
import resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_CPU, ({6 * SECONDS}, {6 * SECONDS}))
resource.setrlimit(resource.RLIMIT_DATA, ({3 * BYTES}, {3 * BYTES}))
code = subprocess.call([sys.executable, "-m", "kubectl_nrl", *sys.argv[1:]], stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(code, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def run_capped(*arguments):
    """Returns the errors of a command that fails. Its time is the processor's, which other tests do not add to."""
    result = subprocess.run([sys.executable, "-c", _MEASURE, *arguments], capture_output=True, text=True, check=True)
    code, seconds, peak_bytes = map(float, result.stdout.split())
    print(f"It took {seconds:.1f} s and {peak_bytes / 10**6:.0f} MB")
    assert code == 1, result.stderr
    assert seconds < SECONDS
    assert peak_bytes < BYTES
    return result.stderr
