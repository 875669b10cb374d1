"""Makes and scores reasoning-gym's tasks. A connection carries one line of JSON each way.

    {task, heldOut}      ─►  {question, entry}
    {entry, completion}  ─►  {score}

Some of its verifiers evaluate the model's answer, so each request gets a process of its own, with limits.
"""

import ast
import base64
import dataclasses
import difflib
import hashlib
import json
import multiprocessing
import pickle
import random
import resource
import socketserver
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import reasoning_gym
from reasoning_gym.factory import DATASETS
from reasoning_gym.utils import extract_answer

from nrl_pod.environments.gateway import BACKLOG
from nrl_pod.environments.settings import ServerSettings, SettingsError

_HELD_OUT_ONE_IN = 8
_MAX_DRAWS = 256
_TIME_LIMIT_SECONDS = 60
_MEMORY_LIMIT_BYTES = 2**29
# These read a list with `eval`, to which an answer could name the variable that holds the solution.
_EVALUATING_MODULES = ("binary_matrix", "spiral_matrix", "string_insertion")

Message = dict[str, Any]


class Tasks:
    """One data set of reasoning-gym, whose tasks go by their numbers."""

    def __init__(self, name: str, args: dict[str, Any]) -> None:
        _require_known(name, args)
        self._name = name
        self._args = args
        try:
            self._scorer = self._data_set(seed=0)
        except (AssertionError, TypeError, ValueError) as error:
            raise SettingsError(f"args: {name} refuses them: {error}") from None
        for module in _EVALUATING_MODULES:
            vars(sys.modules[f"reasoning_gym.algorithmic.{module}"])["eval"] = ast.literal_eval

    def answer(self, request: Message) -> Message:
        if "completion" in request:
            entry = pickle.loads(base64.b64decode(request["entry"]))
            tagged = extract_answer(request["completion"])
            answer = request["completion"].strip() if tagged is None else tagged
            return {"score": float(self._scorer.score_answer(answer, entry))}
        entry = self._entry(request["task"], held_out=request["heldOut"])
        # The verifiers tell tuples from lists, which JSON would not keep.
        return {"question": entry["question"], "entry": base64.b64encode(pickle.dumps(entry)).decode()}

    def _entry(self, task: int, *, held_out: bool) -> Any:
        """Draws until a question is of the wanted side. Its text decides that, since two seeds may give the same."""
        for draw in range(_MAX_DRAWS):
            seed = _hash(f"{task} {draw}") % 2**31
            random.seed(seed)
            entry = self._data_set(seed)[0]
            if (_hash(entry["question"]) % _HELD_OUT_ONE_IN == 0) == held_out:
                return entry
        raise ValueError(f"{self._name} has too few different questions to hold some out; widen its args")

    def _data_set(self, seed: int) -> Any:
        return reasoning_gym.create_dataset(self._name, seed=seed, size=1, **self._args)


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    max_children = 8
    request_queue_size = BACKLOG


def serve(settings: ServerSettings, folder: Path) -> None:
    tasks = Tasks(settings.name, settings.args)

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            if line := self.rfile.readline():
                reply = _answer_within_limits(tasks, json.loads(line))
                self.wfile.write(json.dumps(reply).encode() + b"\n")

    with _Server(str(folder / "socket"), Handler) as server:
        server.serve_forever()


def _answer_within_limits(tasks: Tasks, request: Message) -> Message:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(tasks, request, sender))
    process.start()
    sender.close()
    try:
        if not receiver.poll(_TIME_LIMIT_SECONDS):
            return {"error": f"reasoning-gym took over {_TIME_LIMIT_SECONDS} s"}
        reply: Message = json.loads(receiver.recv_bytes())
        return reply
    except EOFError:
        return {"error": "reasoning-gym ended without a result"}
    finally:
        process.kill()
        process.join()


def _answer(tasks: Tasks, request: Message, sender: Connection) -> None:
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + _MEMORY_LIMIT_BYTES,) * 2)
    try:
        reply = tasks.answer(request)
    except Exception as error:  # noqa: BLE001 - it is the episode's error
        reply = {"error": f"{type(error).__name__}: {error}"}
    sender.send_bytes(json.dumps(reply).encode())


def _require_known(name: str, args: dict[str, Any]) -> None:
    if name not in DATASETS:
        similar = difflib.get_close_matches(name, DATASETS, n=3, cutoff=0)
        raise SettingsError(f"name: reasoning-gym has no data set {name}; the nearest are {', '.join(similar)}")
    _, config_class = DATASETS[name]
    known = [field.name for field in dataclasses.fields(config_class) if field.name not in ("seed", "size")]
    for key in args:
        if key in ("seed", "size"):
            raise SettingsError(f"args.{key}: the data's rows and firstRow choose the tasks; remove it")
        if key not in known:
            raise SettingsError(f"args.{key}: {name} has no such setting; choose from {', '.join(known)}")


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")
