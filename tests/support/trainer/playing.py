"""Runs workflows in this process, against a scripted stand-in for the engines."""

import json
import threading
from contextlib import closing
from functools import cache
from importlib.util import find_spec
from itertools import count, groupby
from pathlib import Path

from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.experience import Prompt
from nrl_trainer.rollout.single_turn import RolloutRequest
from nrl_trainer.rollout.workflows.function import WorkflowFn
from nrl_trainer.rollout.workflows.scheduler import EpisodeScheduler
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


class ScriptedRollouts:
    """A stand-in for `Rollouts`, with no model. `script` gives the text of a reply, from that of its prompt."""

    def __init__(self, tokenizer, script):
        self.tokenizer = tokenizer
        self.script = script
        self.requests = []
        self.batches = []
        self.owed = {}
        self.version = 0
        self.is_slow = lambda prompt: False
        self._keys = count(1)

    def new_batch(self):
        return next(self._keys)

    def submit(self, batch, groups, turn):
        self.batches.append(groups)

    def collect(self, batch, meanwhile):
        return [list(map(self._reply, group)) for group in self.batches[-1]]

    def send(self, request):
        self.owed[key := next(self._keys)] = request
        return key

    def flush(self):
        """All is passed on at once."""

    def receive(self):
        threading.Event().wait(0.002)
        ready = [key for key, each in self.owed.items() if not self.is_slow(self.tokenizer.decode(each.prompt))]
        return {key: self._reply(self.owed.pop(key)) for key in ready}

    def _reply(self, request):
        assert threading.current_thread() is threading.main_thread()
        self.requests.append(request)
        text = self.script(self.tokenizer.decode(request.prompt))
        ends = [text.index(stop) + len(stop) for stop in request.stop if stop in text]
        pieces = text[: min(ends, default=None)].replace("hello", "hel\0lo").split("\0")
        tokens = [token for piece in pieces for token in self.tokenizer.encode(piece)]
        kept = tokens[: request.max_tokens]
        return Completion(kept, [-1.0] * len(kept), kept != tokens, self.version, request.temperature or 1)


class Bench:
    def __init__(self, function, script=f"fine{END}", family="qwen2_5", max_length=4096, changes=None, **workflow):
        """`script` is a function, one reply, or a list of them."""
        self.spec = spec(workflow={"name": "tasks:solve", **workflow}, **changes or {})
        self.tokenizer = tokenizer_of(family)
        self.chat = ChatRenderer(self.spec.data, self.tokenizer)
        replies = iter(script) if isinstance(script, list) else None
        scripted = script if callable(script) else lambda _: next(replies) if replies else script
        self.engines = ScriptedRollouts(self.tokenizer, scripted)
        program = WorkflowFn(self.spec.workflow, function, Path(__file__).parent, b"")
        self.sampler = EpisodeScheduler(program, self.spec, self.engines, self.chat, max_length)

    def order(self, rows=1, size=1, seed=(0, 1), temperature=None, columns=None):
        prompts = []
        for row in range(rows):
            text = self.chat.render(self.chat.messages_of(f"question {row}"), generate=True)
            tokens = self.chat.encode(text + (self.spec.data.reply_prefix or ""))
            prompts.append(
                Prompt(f"row {row}", f"question {row}", tokens, {"row": row, "notes": [], **(columns or {})})
            )
        return RolloutRequest(prompts, size, seed, temperature)

    def groups(self, meanwhile=lambda _: None, **order):
        with closing(self.sampler):
            return self.sampler.collect(self.sampler.submit(self.order(**order)), meanwhile)

    def episode(self):
        ((episode,),) = (group.episodes for group in self.groups())
        return episode

    def marked(self, sample):
        """The reply's text, with the model's own in brackets."""
        runs = groupby(zip(sample.completion.loss_mask, sample.completion.tokens, strict=True), lambda pair: pair[0])
        texts = ((own, self.tokenizer.decode([token for _, token in run])) for own, run in runs)
        return "".join(f"[{text}]" if own else text for own, text in texts)
