"""What all episodes of a run share."""

import copy
import threading
from functools import partial
from typing import TYPE_CHECKING

from nrl_api.spec.root import TrainingSpec
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.experience import Prompt
from nrl_trainer.rollout.workflows.function import WorkflowFn
from nrl_trainer.rollout.workflows.request_queue import RequestQueue
from nrl_trainer.rollout.workflows.session import AsyncSession, Session
from nrl_trainer.rollout.workflows.template import Template
from nrl_trainer.rollout.workflows.threads import Loop, Running, in_thread

if TYPE_CHECKING:
    from nrl_trainer.rollout.workflows.openai_server import Endpoint


class WorkflowContext:
    def __init__(self, program: WorkflowFn, spec: TrainingSpec, chat: ChatRenderer, max_length: int) -> None:
        self.program = program
        self.spec = spec
        self.chat = chat
        self.max_length = max_length
        self.template = Template(chat, spec.data.reply_prefix, spec.model.name)
        self.wake = threading.Event()  # Set when an episode asks or ends.
        # One for all episodes, since a client or a semaphore that the module holds belongs to one loop.
        self._loop = Loop("workflows") if program.is_async else None
        self._endpoint: Endpoint | None = None
        self._opening = threading.Lock()

    def start(self, line: RequestQueue, prompt: Prompt, seed: int) -> Running:
        messages = copy.deepcopy(self.chat.messages_of(prompt.content))
        session = (AsyncSession if self._loop else Session)(line, messages, seed, partial(self._admit, line))
        running = (self._loop.start if self._loop else in_thread)(self.program.bound(session, prompt))
        running.outcome.add_done_callback(lambda _: self.wake.set())
        return running

    def dismiss(self, line: RequestQueue) -> None:
        """Its key is of no more use."""
        with self._opening:
            if self._endpoint:
                self._endpoint.dismiss(line)

    def close(self) -> None:
        for part in (self._loop, self._endpoint):
            if part:
                part.close()
        self._loop = self._endpoint = None

    def _admit(self, line: RequestQueue) -> tuple[str, str]:
        """No port is open until a workflow asks for it."""
        from nrl_trainer.rollout.workflows.openai_server import Endpoint

        with self._opening:
            line.require_open()
            self._endpoint = self._endpoint or Endpoint(self.spec.model.name)
            return self._endpoint.url, self._endpoint.key_of(line)
