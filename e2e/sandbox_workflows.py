"""The workflows of test_sandboxes.py, which copies this file to the run's storage."""

import json
import threading
import time

TIMED_EPISODES = 40
LOOK_AROUND = """
import json, os, socket
try:
    resolves = bool(socket.getaddrinfo("kubernetes.default.svc", 443))
except OSError:
    resolves = False
print(json.dumps({
    "user": os.getuid(),
    "root_is_read_only": bool(os.statvfs("/").f_flag & os.ST_RDONLY),
    "has": [path for path in ("/task", "/var/run/secrets", "/nrl", "/workspace") if os.path.exists(path)],
    "variables": [name for name in os.environ if name.startswith(("RAY", "NRL", "KUBERNETES", "HF"))],
    "files": os.listdir("."),
    "resolves": resolves,
}))
"""
_one_at_a_time = threading.Lock()
_timed = []


def count_vowels(episode):
    """Its reward rests on a file that must last from one turn to the next, and on a sandbox that began empty."""
    for turn in range(2):
        reply = episode.chat("Again." if turn else None)
        result = episode.sandbox.run("cat >> replies; sleep 0.3; tr -cd aeiou < replies | wc -c", stdin=reply)
    return int(result.stdout) + 100 * result.exit_code


def inspect(episode, task):
    """Reports how quickly it gets a sandbox, or what its row's sandbox is like."""
    try:
        if task == "time":
            _take_times(episode)
        else:
            _report(task, json.loads(episode.sandbox.run(["python3", "-c", LOOK_AROUND]).stdout))
    except BaseException as fault:
        _report(task, str(fault))
        raise
    episode.chat()
    return 0


def _take_times(episode):
    with _one_at_a_time:
        time.sleep(0.2)
        _timed.append([_milliseconds(episode), _milliseconds(episode)])
        if len(_timed) == TIMED_EPISODES:
            _report("time", _timed)


def _milliseconds(episode):
    started = time.perf_counter()
    episode.sandbox.run(["true"])
    return round(1000 * (time.perf_counter() - started), 1)


def _report(task, facts):
    print(f"report {task}: {json.dumps(facts)}\n", end="", flush=True)  # One write, which no other thread splits.
