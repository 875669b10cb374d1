"""Plays episodes against the real libraries, in their own venvs and in bubblewrap, with a scripted engine."""

import os
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.data.readers.generated import task_prompt
from nrl_trainer.experience import Prompt
from nrl_trainer.rollout.environments import registry
from nrl_trainer.rollout.episodes.host import EpisodeHost
from nrl_trainer.rollout.episodes.scheduler import EpisodeScheduler
from nrl_trainer.rollout.sampler import RolloutRequest
from nrl_trainer.rollout.workflow_loading import load_workflows
from nrl_trainer.rollout.workflows.context import WorkflowContext
from tests.support.common import CHECKOUT, spec
from tests.support.trainer.workflow_bench import ScriptedRouter, WorkersInThreads, sample_groups, tokenizer_of

PROJECT = CHECKOUT / "tests/support/environments"
TASKS = {"path": "builtin:environment", "rows": 1}


def environment_spec(environment, **changes):
    base = {"environment": environment | {"retries": 0}, "data": {"train": TASKS}, "code": {"path": str(PROJECT)}}
    return spec(base, rewards=None, **changes)


def job_config_of(run_spec, folder, *, local=True):
    places = dict.fromkeys(("run_directory", "channel", "door"), str(folder))
    return TrainingJobConfig(name="demo", attempt=1, spec=run_spec, local=local, **places)


@contextmanager
def serving(environment, sandboxes=None, **changes):
    """Gives a bench for the environment, whose server lasts as long as the block."""
    bench = EnvironmentBench(environment_spec(environment, **changes), sandboxes)
    with (
        tempfile.TemporaryDirectory() as folder,
        registry.running(job_config_of(bench.spec, folder), bench.tokenizer) as variables,
    ):
        bench.variables = variables
        yield bench


class EnvironmentBench:
    def __init__(self, run_spec, sandboxes=None):
        self.spec = run_spec
        self.variables = {}
        self.tokenizer = tokenizer_of("qwen2_5")
        self.engines = None
        self._chat = ChatRenderer(run_spec.data, self.tokenizer)
        self._sandboxes = sandboxes

    def groups(self, script, tasks=(0,), size=1, columns=None):
        """`script` is a function of the prompt's text, or the list of the completions that one episode gets."""
        texts = iter(script) if isinstance(script, list) else None
        self.engines = ScriptedRouter(self.tokenizer, (lambda _: next(texts)) if texts else script)

        def make_host():
            workflow_fns = load_workflows(self.spec, Path(), Path())
            context = WorkflowContext(workflow_fns, self.spec, self._chat, 4096, self._sandboxes)
            return EpisodeHost(context, None if self.spec.episodes_run_in_lockstep else self.engines)

        prompts = [self._prompt(task, columns or {}) for task in tasks]
        with mock.patch.dict(os.environ, self.variables):
            scheduler = EpisodeScheduler(self.spec, self.engines, WorkersInThreads(make_host, 1))
            with closing(scheduler):
                return sample_groups(scheduler, RolloutRequest(prompts, size, (0, 1), None))

    def episode(self, script, task=0, **columns):
        ((episode,),) = (group.episodes for group in self.groups(script, [task], columns=columns))
        return episode

    def learned_text(self, episode):
        (sample,) = episode.samples
        pairs = zip(sample.completion.tokens, sample.completion.loss_mask, strict=True)
        return self.tokenizer.decode([token for token, is_learned in pairs if is_learned])

    def _prompt(self, task, columns):
        text = task_prompt(task)
        tokens = self._chat.encode(self._chat.render(self._chat.messages_of(text), generate=True))
        return Prompt(f"task {task}", text, tokens, {"task": task, **columns}, "train")


def contents(episode, role):
    return [message["content"] for message in episode.messages if message["role"] == role]
