"""Has all episodes take each turn together, so that no completion depends on timing.

The last bits of a completion depend on what it is batched with. So a turn is generated only once every running episode
has asked for it, and in one order. Only a pool that stays short of sandboxes ends that: the episodes that hold them
would otherwise wait for ever for one that has none.
"""

import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

from nrl_trainer.rollout.router import EngineRouter
from nrl_trainer.samples import Completion, Request

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_SANDBOX_WAIT_SECONDS = 90  # Enough to replace a lost pod.


@dataclass(frozen=True)
class _Turn:
    submission: int
    requests: dict[int, Request]  # By the id of each episode, in the order of the submission.


class Lockstep:
    """Gathers the episodes' requests into turns."""

    def __init__(self, router: EngineRouter) -> None:
        self._router = router
        self._requests: dict[int, Request] = {}  # Those that wait for a completion, by the id of each episode.
        self._turn: _Turn | None = None
        # An episode whose worker is lost asks the same again, and then catches up without changing any batch.
        self._generated: dict[int, list[tuple[Request, Completion]]] = {}
        self._lacks_sandboxes_since: float | None = None
        self._waits_for_sandboxes = True

    @property
    def is_generating(self) -> bool:
        return self._turn is not None

    def is_waiting(self, episode_id: int) -> bool:
        return episode_id in self._requests

    def ask(self, episode_id: int, request: Request) -> Completion | None:
        """Returns the request's completion if the episode has had it before, and otherwise keeps it for a turn."""
        for earlier_request, completion in self._generated.get(episode_id, ()):
            if earlier_request == request:
                return completion
        self._requests[episode_id] = request
        return None

    def withdraw(self, episode_id: int) -> None:
        """Drops the request of an episode that will begin again."""
        self._requests.pop(episode_id, None)

    def forget(self, episode_id: int) -> None:
        self._generated.pop(episode_id, None)

    def begin_turn_if_ready(self, episode_ids: Sequence[int], without_sandbox: Collection[int]) -> None:
        """Submits a turn if none is under way and all of the episodes have asked for one."""
        if self._turn:
            return
        absent = [episode_id for episode_id in episode_ids if not self.is_waiting(episode_id)]
        if len(absent) == len(episode_ids) or any(episode_id not in without_sandbox for episode_id in absent):
            self._lacks_sandboxes_since = None
            return
        if absent and not self._has_given_up_on_sandboxes():
            return
        self._lacks_sandboxes_since = None
        requests = {episode_id: self._requests[episode_id] for episode_id in episode_ids if self.is_waiting(episode_id)}
        groups = [list(group) for _, group in groupby(requests.values(), lambda request: request.group)]
        self._turn = _Turn(self._router.submit(groups), requests)

    def poll(self) -> tuple[dict[int, Completion], bool]:
        """Waits a moment for the turn. Returns the episodes' completions once it has ended, and whether it advanced."""
        turn = self._turn
        assert turn, "one is under way"
        advanced = self._router.poll([turn.submission], _POLL_SECONDS)
        groups = self._router.take(turn.submission)
        if groups is None:
            return {}, advanced
        self._turn = None
        completions = {}
        for (episode_id, request), completion in zip(turn.requests.items(), chain.from_iterable(groups), strict=True):
            self._generated.setdefault(episode_id, []).append((request, completion))
            if self._requests.get(episode_id) == request:
                del self._requests[episode_id]
                completions[episode_id] = completion
        return completions, True

    def _has_given_up_on_sandboxes(self) -> bool:
        """Whether turns go without the episodes that lack a sandbox, as they do for good after one long wait."""
        self._lacks_sandboxes_since = self._lacks_sandboxes_since or time.monotonic()
        if self._waits_for_sandboxes and time.monotonic() - self._lacks_sandboxes_since > _SANDBOX_WAIT_SECONDS:
            self._waits_for_sandboxes = False
            log.warning("Sandboxes are lacking. The run goes on with those that it has, and may not repeat bit for bit")
        return not self._waits_for_sandboxes
