"""Divides generation among the engines. The unfinished work of an engine that is lost goes to the others.

    submit(groups) ──> batches, one for each engine ──> flush or poll: EngineWorker.exchange ──> take(submission)

A group, which is the requests for one prompt, always stays on one engine. An engine gets all of a batch at once, and
returns it complete, so that what a completion was batched with does not depend on timing. For a submission that
streams, each group is a batch of its own.
"""

import math
import secrets
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from ray.exceptions import RayError

from nrl_api.causes import Cause
from nrl_api.protocol.events import AttemptEnded
from nrl_trainer import failures
from nrl_trainer.actors.calls import Handle, Ref, finished, remote, result_of
from nrl_trainer.actors.engine_worker import EngineReport, EngineWorker
from nrl_trainer.samples import Completion, Request

RequestGroup = Sequence[Request]
Load = tuple[int, int]  # An engine's unfinished groups, and the tokens of their prompts.
_CHECK_SECONDS = 0.5
_MAX_REMEMBERED_GROUPS = 2**15  # More than can have episodes under way.


@dataclass(frozen=True)
class _Batch:
    """Some of a submission's groups, which one engine generates together."""

    submission: int
    groups: dict[int, RequestGroup]  # By their positions in the submission.
    rotation: int | None
    separately: bool = False


@dataclass
class _Submission:
    num_groups: int  # Without those that `take_groups` has returned.
    completions: dict[int, list[Completion]] = field(default_factory=dict)  # Of the finished groups, by position.


@dataclass(eq=False)
class _EngineState:
    """What is under way between this router and one engine."""

    engine: Handle[EngineWorker]
    batches: dict[int, _Batch] = field(default_factory=dict)  # The unfinished ones, by their ids.
    unsent: list[int] = field(default_factory=list)  # The ids of those that it has yet to get.
    calls: list[Ref[EngineReport]] = field(default_factory=list)
    num_completions: int = 0  # As of its last report.
    busy_seconds: float = 0.0  # Likewise.
    # The engine keeps apart the batches of each router, and those of a router that has lost it and got it back.
    client: str = field(default_factory=lambda: f"{secrets.token_hex(8)}-")

    def exchange(self, seconds: float) -> None:
        """Begins a call that sends the engine its new batches."""
        self.calls.append(remote(self.engine, EngineWorker.exchange, self.take_unsent(), seconds, self.client))

    @property
    def load(self) -> Load:
        groups = [group for batch in self.batches.values() for group in batch.groups.values()]
        return len(groups), sum(len(group[0].prompt) for group in groups)

    def take_unsent(self) -> dict[int, list[Request]]:
        batches = {
            batch_id: [request for group in self.batches[batch_id].groups.values() for request in group]
            for batch_id in self.unsent
        }
        self.unsent.clear()
        return batches


class EngineRouter:
    """Makes all engines one source of completions."""

    def __init__(self, engines: Sequence[Handle[EngineWorker]], *, replaceable: bool = False) -> None:
        """Unless the engines are `replaceable`, the loss of one is an error."""
        self.failures: dict[int, AttemptEnded] = {}  # Why engines were removed, by the `id` of each handle.
        self._states = [_EngineState(engine) for engine in engines]
        self._replaceable = replaceable
        self._submissions: dict[int, _Submission] = {}
        self._unassigned: list[_Batch] = []
        self._submission_ids = count()
        self._batch_ids = count()
        self._engine_of_group: dict[int, _EngineState] = {}  # By `Request.group`, the least recently used first.
        self._checked_at = -math.inf
        self._busy_seconds = 0.0

    @property
    def engines(self) -> list[Handle[EngineWorker]]:
        return [state.engine for state in self._states]

    def add_engine(self, engine: Handle[EngineWorker]) -> None:
        self._states.append(_EngineState(engine))

    def has_engine(self, engine: Handle[EngineWorker]) -> bool:
        return any(state.engine is engine for state in self._states)

    def remove_engine(self, engine: Handle[EngineWorker]) -> None:
        """Stops using an engine, and queues its batches again."""
        for state in self._states:
            if state.engine is engine:
                self._unassigned += state.batches.values()
        self._states = [state for state in self._states if state.engine is not engine]

    def set_engines(self, engines: Sequence[Handle[EngineWorker]]) -> None:
        """Uses just these engines from now on. Their handles may be copies of those that it has."""
        for engine in self.engines:
            if engine not in engines:
                self.remove_engine(engine)
        for engine in engines:
            if engine not in self.engines:
                self.add_engine(engine)

    def submit(self, groups: Sequence[RequestGroup], rotation: int | None = None, *, separately: bool = False) -> int:
        """Queues groups for the next `flush` or `poll`, and returns the id of this submission.

        With a `rotation`, they are balanced over the engines by `spread`. Without one, each goes to the engine that had
        its `Request.group` last, whose prefix cache has the earlier turns of that conversation. Groups that
        are submitted `separately` each come back as soon as they end.
        """
        submission = next(self._submission_ids)
        self._submissions[submission] = _Submission(len(groups))
        self._unassigned.append(_Batch(submission, dict(enumerate(groups)), rotation, separately))
        return submission

    def flush(self) -> None:
        """Sends the engines all that is queued, without waiting. An error in this shows in a later `poll`."""
        self._assign_batches()
        for state in self._states:
            if state.unsent:
                state.exchange(seconds=0)

    def poll(self, submissions: Collection[int], seconds: float) -> bool:
        """Waits up to `seconds` for the engines that work on the submissions. Returns whether any completion ended.

        An engine takes one call at a time, so a new request for it may have to wait for as long.
        """
        self._assign_batches()
        for state in self._states:
            is_awaited = any(batch.submission in submissions for batch in state.batches.values())
            if (is_awaited or state.unsent) and not state.calls:
                state.exchange(seconds)
        if not self._states:
            time.sleep(seconds)
        state_of_call = {call: state for state in self._states for call in state.calls}
        advanced = False
        for call in finished(list(state_of_call), seconds):
            advanced |= self._receive(state_of_call[call], call)
        return advanced

    def check_engines(self) -> bool:
        """Looks for failures of engines that others call, without waiting. Returns whether any completion has ended."""
        if time.monotonic() - self._checked_at >= _CHECK_SECONDS:
            self._checked_at = time.monotonic()
            for state in self._states:
                if not state.calls:
                    state.exchange(seconds=0)
        return self.poll((), seconds=0)

    def take(self, submission: int) -> list[list[Completion]] | None:
        """Returns a submission's completions, by group, and forgets it. Returns None while some are missing."""
        progress = self._submissions[submission]
        if len(progress.completions) < progress.num_groups:
            return None
        del self._submissions[submission]
        return [progress.completions[position] for position in range(progress.num_groups)]

    def take_groups(self, submission: int) -> tuple[dict[int, list[Completion]], bool]:
        """Returns the groups that have ended since the last call, by position, and whether those were the last."""
        progress = self._submissions[submission]
        completions = progress.completions
        progress.completions = {}
        progress.num_groups -= len(completions)
        if not progress.num_groups:
            del self._submissions[submission]
        return completions, not progress.num_groups

    def pin_group(self, group: int, engine: Handle[EngineWorker]) -> None:
        """Sends the requests of a `Request.group` to an engine for as long as that lasts. It may be lost already."""
        for state in self._states:
            if state.engine == engine:
                self._engine_of_group[group] = state

    def take_busy_seconds(self) -> float:
        """Returns the sum of the time that the engines have reported working since the last call."""
        seconds = self._busy_seconds
        self._busy_seconds = 0.0
        return seconds

    def _assign_batches(self) -> None:
        """Divides the queued groups among the engines, if there are any."""
        if not self._states:
            return
        for batch in self._unassigned:
            groups_by_engine: dict[int, dict[int, RequestGroup]] = {}
            for (position, group), index in zip(batch.groups.items(), self._choose_engines(batch), strict=True):
                groups_by_engine.setdefault(index, {})[position] = group
            for index, groups in groups_by_engine.items():
                parts = [{position: group} for position, group in groups.items()] if batch.separately else [groups]
                for part in parts:
                    batch_id = next(self._batch_ids)
                    self._states[index].batches[batch_id] = replace(batch, groups=part)
                    self._states[index].unsent.append(batch_id)
        self._unassigned.clear()

    def _choose_engines(self, batch: _Batch) -> list[int]:
        first_requests = [group[0] for group in batch.groups.values()]
        if batch.rotation is None:
            return [self._engine_with_prefix(request.group) for request in first_requests]
        prompt_lengths = [len(request.prompt) for request in first_requests]
        return spread(prompt_lengths, [state.load for state in self._states], batch.rotation)

    def _engine_with_prefix(self, group: int) -> int:
        """Returns the index of a group's engine, which stays the same while other engines come and go."""
        state = self._engine_of_group.pop(group, None)
        index = self._states.index(state) if state and state in self._states else group % len(self._states)
        self._engine_of_group[group] = self._states[index]
        if len(self._engine_of_group) > _MAX_REMEMBERED_GROUPS:
            del self._engine_of_group[next(iter(self._engine_of_group))]
        return index

    def _receive(self, state: _EngineState, call: Ref[EngineReport]) -> bool:
        """Takes in the result of a call that has ended, and returns whether the engine has made progress."""
        if state not in self._states:  # An earlier call of this poll has failed.
            return False
        state.calls.remove(call)
        try:
            report = result_of(call)
        except RayError as error:
            failure = failures.describe(error)
            if not self._replaceable or failure.cause is Cause.GPU_FAULT:  # A new engine would get the same GPU.
                raise
            self.failures[id(state.engine)] = failure
            self.remove_engine(state.engine)
            return False
        for batch_id, completions in report.finished_batches.items():
            batch = state.batches.pop(batch_id)
            remaining = iter(completions)
            for position, group in batch.groups.items():
                self._submissions[batch.submission].completions[position] = [next(remaining) for _ in group]
        self._busy_seconds += max(0.0, report.busy_seconds - state.busy_seconds)
        state.busy_seconds = max(state.busy_seconds, report.busy_seconds)
        if report.num_completions <= state.num_completions:
            return False
        state.num_completions = report.num_completions
        return True


def spread(prompt_lengths: Sequence[int], present_loads: Sequence[Load], rotation: int) -> list[int]:
    """Returns the index of an engine for each prompt, given the work that each engine has yet to finish.

    Completions cost most and their lengths are not known, so the counts are evened out first, and then the prompts'
    tokens. `rotation` varies which engines get the prompts that are left over.
    """
    loads = list(present_loads)
    num_engines = len(loads)
    first_engine = rotation * len(prompt_lengths)
    engine_of_prompt = [0] * len(prompt_lengths)
    for prompt in sorted(range(len(prompt_lengths)), key=prompt_lengths.__getitem__, reverse=True):
        engine = min(range(num_engines), key=lambda index: (loads[index], (index - first_engine) % num_engines))
        num_prompts, num_tokens = loads[engine]
        loads[engine] = (num_prompts + 1, num_tokens + prompt_lengths[prompt])
        engine_of_prompt[prompt] = engine
    return engine_of_prompt
