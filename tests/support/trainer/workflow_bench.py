"""Runs workflows in this process, against a scripted stand-in for the engines."""

import json
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing
from functools import cache
from importlib.util import find_spec
from itertools import count, groupby
from pathlib import Path

from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.experience import Prompt
from nrl_trainer.rollout.episodes.host import EpisodeHost
from nrl_trainer.rollout.episodes.scheduler import EpisodeScheduler
from nrl_trainer.rollout.episodes.worker_pool import PooledWorker
from nrl_trainer.rollout.sampler import RolloutRequest
from nrl_trainer.rollout.workflows.context import WorkflowContext
from nrl_trainer.rollout.workflows.function import WorkflowFn
from nrl_trainer.samples import Completion
from tests.support.common import spec
from tests.support.trainer.rows import byte_tokenizer

END = "<|im_end|>"
SPECIAL = ("<|im_start|>", END, "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>")
SPECIAL += ("<|python_tag|>", "<start_of_turn>", "<end_of_turn>")
ON_GPUS = {"cluster": {"trainer": {"gpus": 1}}}


@cache
def tokenizer_of(family):
    """With the real template of a family, as TRL keeps it. It writes "hello" as one token, and the stand-in as five."""
    template = Path(find_spec("trl").origin).with_name("chat_templates") / f"{family}.jinja"
    tokenizer = byte_tokenizer(template.read_text(), SPECIAL)
    tokenizer.add_tokens(["hello"])
    return tokenizer


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: The other.
    """
    return a + b


def wait_for_groups(sampler, request, on_poll=lambda advanced: None):
    while (progress := sampler.poll(request)).groups is None:
        on_poll(progress.advanced)
    return progress.groups


def sample_groups(sampler, request, on_poll=lambda advanced: None):
    sampler.submit(request)
    return wait_for_groups(sampler, request, on_poll)


class ScriptedRouter:
    """A stand-in for `EngineRouter`, with no model. `script` gives a completion's text, from that of its prompt."""

    def __init__(self, tokenizer, script):
        self.tokenizer = tokenizer
        self.script = script
        self.engines = []
        self.failures = {}
        self.requests = []
        self.batches = []
        self.owed = {}
        self.version = 0
        self.is_slow = lambda prompt: False
        self._finished = {}
        self._submission_ids = count()
        self._lock = threading.Lock()  # It serves the driver and all workers.
        self._num_checked = 0

    def set_engines(self, engines):
        """Does nothing, since it has none."""

    def submit(self, groups, rotation=None, separately=False):
        with self._lock:
            submission = next(self._submission_ids)
            self.owed[submission] = groups
            self.batches.append(groups)
        return submission

    def poll(self, submissions, seconds):
        threading.Event().wait(min(seconds, 0.002))
        with self._lock:
            ready = [
                submission
                for submission, groups in self.owed.items()
                if not self.is_slow(self.tokenizer.decode(groups[0][0].prompt))
            ]
            for submission in ready:
                self._finished[submission] = [list(map(self._complete, group)) for group in self.owed.pop(submission)]
        return bool(ready)

    def check_engines(self):
        has_advanced = len(self.requests) > self._num_checked
        self._num_checked = len(self.requests)
        return has_advanced

    def take(self, submission):
        return self._finished.pop(submission, None)

    def take_groups(self, submission):
        groups = self.take(submission)
        return dict(enumerate(groups or ())), groups is not None

    def take_busy_seconds(self):
        return 0

    def pin_group(self, group, engine):
        """Does nothing, since it has no engines."""

    def _complete(self, request):
        self.requests.append(request)
        text = self.script(self.tokenizer.decode(request.prompt))
        ends = [text.index(stop) + len(stop) for stop in request.stop if stop in text]
        parts = text[: min(ends, default=None)].replace("hello", "hel\0lo").split("\0")
        tokens = [token for part in parts for token in self.tokenizer.encode(part)]
        kept = tokens[: request.max_tokens]
        return Completion(kept, [-1.0] * len(kept), kept != tokens, self.version, request.temperature or 1)


class WorkersInThreads:
    """A stand-in for `EpisodeWorkerPool`, whose workers are real hosts in this process."""

    def __init__(self, make_host, count):
        self._make_host = make_host
        self._threads = {}
        self.workers = []
        for _ in range(count):
            self.add_worker()

    def add_worker(self):
        worker = PooledWorker(self._make_host(), loading=None)
        self._threads[worker] = ThreadPoolExecutor(1)
        self.workers = [*self.workers, worker]

    def lose(self, worker):
        self.workers = [other for other in self.workers if other is not worker]
        self._threads.pop(worker).shutdown(wait=False)
        worker.actor.close()

    def send(self, worker, orders, seconds):
        worker.calls.append(self._threads[worker].submit(worker.actor.exchange, orders, seconds))

    def collect(self, seconds):
        busy = [worker for worker in self.workers if worker.calls]
        if not busy:
            threading.Event().wait(seconds)
        done = wait([worker.calls[0] for worker in busy], seconds, FIRST_COMPLETED).done
        return [(worker, worker.calls.popleft().result()) for worker in busy if worker.calls[0] in done]

    def forget_crashes(self):
        """Does nothing, since it counts none."""

    def post_mortem(self, worker):
        """Does nothing, since nothing is debugged."""

    def close(self):
        for worker in self.workers:
            self.lose(worker)


class WorkflowBench:
    def __init__(
        self,
        function,
        script=f"fine{END}",
        family="qwen2_5",
        max_length=4096,
        changes=None,
        *,
        sandboxes=None,
        workers=1,
        **workflow,
    ):
        """`script` is a function, one completion, or a list of them. `family` is a name or a tokenizer."""
        self.spec = spec(workflow={"name": "tasks:solve", **workflow}, **changes or {})
        self.tokenizer = tokenizer_of(family) if isinstance(family, str) else family
        self.chat = ChatRenderer(self.spec.data, self.tokenizer)
        texts = iter(script) if isinstance(script, list) else None
        scripted = script if callable(script) else lambda _: next(texts) if texts else script
        self.engines = ScriptedRouter(self.tokenizer, scripted)
        workflow_fns = {"workflow": WorkflowFn(self.spec.workflow, function)}

        def make_host():
            context = WorkflowContext(workflow_fns, self.spec, self.chat, max_length, sandboxes)
            return EpisodeHost(context, None if self.spec.episodes_run_in_lockstep else self.engines)

        self.pool = WorkersInThreads(make_host, workers)
        self.sampler = EpisodeScheduler(self.spec, self.engines, self.pool)

    def request(self, rows=1, size=1, seed=(0, 1), temperature=None, columns=None):
        prompts = []
        for row in range(rows):
            text = self.chat.render(self.chat.messages_of(f"question {row}"), generate=True)
            tokens = self.chat.encode(text + (self.spec.data.reply_prefix or ""))
            prompts.append(
                Prompt(f"row {row}", f"question {row}", tokens, {"row": row, "notes": [], **(columns or {})})
            )
        return RolloutRequest(prompts, size, seed, temperature)

    def groups(self, on_poll=lambda advanced: None, **request):
        with closing(self.sampler):
            return sample_groups(self.sampler, self.request(**request), on_poll)

    def episode(self):
        ((episode,),) = (group.episodes for group in self.groups())
        return episode

    def marked(self, sample):
        """Returns the completion's text, with the tokens of the loss mask in brackets."""
        runs = groupby(zip(sample.completion.loss_mask, sample.completion.tokens, strict=True), lambda pair: pair[0])
        texts = ((learned, self.tokenizer.decode([token for _, token in run])) for learned, run in runs)
        return "".join(f"[{text}]" if learned else text for learned, text in texts)
