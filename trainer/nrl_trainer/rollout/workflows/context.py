"""What all episodes of a worker share."""

import copy
import threading
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from nrl_api.errors import UserError
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.experience import Prompt
from nrl_trainer.rollout.workflows.episode_try import EpisodeTry
from nrl_trainer.rollout.workflows.function import WorkflowFn
from nrl_trainer.rollout.workflows.request_queue import RequestQueue
from nrl_trainer.rollout.workflows.session import AsyncSession, Session
from nrl_trainer.rollout.workflows.template import TurnTokenizer
from nrl_trainer.rollout.workflows.threads import EventLoopThread, RunningCall, run_in_thread
from nrl_trainer.sandboxes.protocol import Sandbox, SandboxPool
from nrl_trainer.sandboxes.row_image import row_image

if TYPE_CHECKING:
    from nrl_trainer.rollout.workflows.endpoint.server import EndpointServer


class WorkflowContext:
    """The run's workflows, with the event loop, the endpoint and the sandboxes that their episodes use."""

    def __init__(
        self,
        workflow_fns: Mapping[str, WorkflowFn],
        spec: TrainingSpec,
        chat: ChatRenderer,
        max_length: int,
        sandboxes: SandboxPool | None = None,
    ) -> None:
        self.workflow_fns = workflow_fns  # With the keys of `spec.workflows`.
        self.chat = chat
        self.max_length = max_length
        self.turn_tokenizer = TurnTokenizer(chat, spec.data.reply_prefix, spec.model.name, max_length)
        self.wakeup = threading.Event()  # It is set when an episode makes a request or ends.
        self._spec = spec
        self._sandboxes = sandboxes
        # One loop serves all episodes, since a client or a semaphore that the user's module holds belongs to one loop.
        self._event_loop = EventLoopThread("workflows")
        self._server: EndpointServer | None = None
        self._server_lock = threading.Lock()

    def new_try(self, prompt: Prompt, *, timeouts_are_results: bool) -> EpisodeTry:
        return EpisodeTry(
            self.wakeup,
            self._acquire_sandbox,
            row_image(self._spec.sandbox, prompt.columns),
            self._spec.services,
            timeouts_are_results=timeouts_are_results,
        )

    def start(self, workflow_fn: WorkflowFn, episode_try: EpisodeTry, prompt: Prompt, seed: int) -> RunningCall:
        """Calls the workflow for one try of an episode."""
        messages = copy.deepcopy(self.chat.messages_of(prompt.content))
        credentials = partial(self._credentials, episode_try.queue)
        if workflow_fn.is_async:
            async_session = AsyncSession(episode_try, messages, seed, credentials)
            call = self._event_loop.start(workflow_fn.bind(async_session, prompt))
        else:
            call = run_in_thread(workflow_fn.bind(Session(episode_try, messages, seed, credentials), prompt))
        call.outcome.add_done_callback(lambda _: self.wakeup.set())
        return call

    def revoke_key(self, queue: RequestQueue) -> None:
        with self._server_lock:
            if self._server:
                self._server.revoke_key(queue)

    def close(self) -> None:
        self._event_loop.close()
        if self._server:
            self._server.close()

    def _acquire_sandbox(self, image: str | None) -> Sandbox:
        if not self._sandboxes:
            raise UserError("it uses a sandbox, and the run has none; add sandbox: {} to the spec")
        return self._sandboxes.acquire(image)

    def _credentials(self, queue: RequestQueue) -> tuple[str, str]:
        """Returns the server's URL and the try's API key. No port is open until a workflow asks for them."""
        from nrl_trainer.rollout.workflows.endpoint.server import EndpointServer

        with self._server_lock:
            queue.require_open()
            self._server = self._server or EndpointServer(self._spec.model.name)
            return self._server.url, self._server.key_for(queue)
