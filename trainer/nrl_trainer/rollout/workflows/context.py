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
from nrl_trainer.rollout.workflows.template import TurnTokenizer
from nrl_trainer.rollout.workflows.threads import EventLoopThread, RunningCall, run_in_thread

if TYPE_CHECKING:
    from nrl_trainer.rollout.workflows.endpoint.server import EndpointServer


class WorkflowContext:
    """The user's function, with the event loop and the endpoint that its episodes use."""

    def __init__(self, workflow_fn: WorkflowFn, spec: TrainingSpec, chat: ChatRenderer, max_length: int) -> None:
        self.workflow_fn = workflow_fn
        self.spec = spec
        self.chat = chat
        self.max_length = max_length
        self.turn_tokenizer = TurnTokenizer(chat, spec.data.reply_prefix, spec.model.name)
        self.wakeup = threading.Event()  # It is set when an episode makes a request or ends.
        # One loop serves all episodes, since a client or a semaphore that the user's module holds belongs to one loop.
        self._event_loop = EventLoopThread("workflows") if workflow_fn.is_async else None
        self._server: EndpointServer | None = None
        self._server_lock = threading.Lock()

    def start(self, queue: RequestQueue, prompt: Prompt, seed: int) -> RunningCall:
        """Calls the workflow for one try of an episode, whose requests go to `queue`."""
        messages = copy.deepcopy(self.chat.messages_of(prompt.content))
        credentials = partial(self._credentials, queue)
        if self._event_loop:
            async_session = AsyncSession(queue, messages, seed, credentials)
            call = self._event_loop.start(self.workflow_fn.bind(async_session, prompt))
        else:
            call = run_in_thread(self.workflow_fn.bind(Session(queue, messages, seed, credentials), prompt))
        call.outcome.add_done_callback(lambda _: self.wakeup.set())
        return call

    def revoke_key(self, queue: RequestQueue) -> None:
        with self._server_lock:
            if self._server:
                self._server.revoke_key(queue)

    def close(self) -> None:
        if self._event_loop:
            self._event_loop.close()
            self._event_loop = None
        if self._server:
            self._server.close()
            self._server = None

    def _credentials(self, queue: RequestQueue) -> tuple[str, str]:
        """Returns the server's URL and the try's API key. No port is open until a workflow asks for them."""
        from nrl_trainer.rollout.workflows.endpoint.server import EndpointServer

        with self._server_lock:
            queue.require_open()
            self._server = self._server or EndpointServer(self.spec.model.name)
            return self._server.url, self._server.key_for(queue)
