"""One episode, through all of its tries, as the main thread sees it."""

import traceback
from typing import TYPE_CHECKING

from nrl_api.errors import UserError, one_line
from nrl_trainer.debugging import CLOCK
from nrl_trainer.experience import Episode
from nrl_trainer.rollout.workflows.context import WorkflowContext
from nrl_trainer.rollout.workflows.request_queue import ChatRequest, ChatResponse, RequestQueue
from nrl_trainer.rollout.workflows.threads import Running
from nrl_trainer.rollout.workflows.transcript import Transcript, Turn
from nrl_trainer.samples import Completion, Request, derive_seed

if TYPE_CHECKING:
    from nrl_trainer.rollout.single_turn import RolloutRequest

_EMPTY_REPLIES = 100  # A workflow that is cut off gets these, so that it can still come to its reward.


class EpisodeRunner:
    """It asks one thing at a time, and does not end while an engine owes it a reply."""

    _running: Running
    _spent: float  # The workflow's own seconds in this try, up to `_since`.
    _since: float

    def __init__(self, stage: WorkflowContext, order: "RolloutRequest", row: int, number: int) -> None:
        self.row = row
        self.number = number
        self.prompt = order.prompts[row]
        self.request: Request | None = None  # What it waits for.
        self.episode: Episode | None = None
        self.errors: list[Exception] = []  # One for each try that failed.
        self.over = False
        self._stage = stage
        self._order = order
        self._workflow = stage.program.workflow
        self._seed = (*order.seed, row, number)
        # A retry that asks the same needs no engine, and so catches up without changing what others are batched with.
        self._heard: dict[int, tuple[Request, Completion]] = {}
        self._try()

    def poll(self) -> None:
        if self.request or self.over:
            return
        asked = self._line.first()
        now = max(self._since, asked.at) if asked else CLOCK.now()
        self._spent = self._spent + now - self._since
        self._since = now
        if self._running.outcome.done():
            error = self._running.outcome.exception()
            self._end(error if isinstance(error, Exception) else None)
        elif self._spent > self._workflow.timeout_seconds:
            self._end(self._time_out())
        elif asked and self._refused >= _EMPTY_REPLIES:
            self._end(None)
        elif asked:
            self._consider(asked.question)

    def hear(self, reply: Completion) -> None:
        assert self.request and self._turn, "it has asked"  # noqa: PT018
        self._heard[self._transcript.turns] = (self.request, reply)
        self.request = None
        self._since = CLOCK.now()
        if awaited := self._line.take():  # A reply that nobody waits for any more had no effect, and is not learned.
            awaited.set_result(self._transcript.record(self._turn, reply))

    def abandon(self) -> None:
        if not self._line.close():
            self._running.interrupt()
        self._stage.dismiss(self._line)

    def _try(self) -> None:
        stage = self._stage
        self._line = RequestQueue(stage.wake)
        self._transcript = Transcript(stage.template, self.prompt, stage.chat.messages_of(self.prompt.content))
        self._turn: Turn | None = None
        self._refused = 0
        self._spent = 0.0
        self._since = CLOCK.now()
        self._running = stage.start(self._line, self.prompt, derive_seed(*self._seed, "random"))

    def _consider(self, question: ChatRequest) -> None:
        turns = self._transcript.turns
        longest = self._stage.spec.rollout.max_new_tokens
        try:
            self._turn = turn = self._transcript.prepare(question)
        except Exception as error:  # noqa: BLE001 - the messages are the workflow's, so it gets the error
            self._settle(UserError(one_line(f"cannot make tokens of the messages: {error}", 400)))
            return
        if turns >= self._workflow.max_turns or len(turn.tokens) >= self._stage.max_length:
            self._line.truncated, self._refused = True, self._refused + 1
            self._settle(ChatResponse(truncated=True, prompt_tokens=len(turn.tokens)))
            return
        self.request = Request(
            turn.tokens,
            derive_seed(*self._seed, turns),
            group=self._order.turn + self.row,
            temperature=self._order.temperature,
            max_tokens=min(question.max_tokens or longest, longest),
            stop=question.stop,
            images=turn.images,
        )
        if (heard := self._heard.get(turns)) and heard[0] == self.request:
            self.hear(heard[1])
            self._stage.wake.set()

    def _settle(self, answer: ChatResponse | UserError) -> None:
        """Without an engine."""
        self._since = CLOCK.now()
        if awaited := self._line.take():
            if isinstance(answer, UserError):
                awaited.set_exception(answer)
            else:
                awaited.set_result(answer)
        self._stage.wake.set()

    def _end(self, error: Exception | None) -> None:
        outcome = self._running.outcome
        result = outcome.result() if outcome.done() and not outcome.exception() else None
        self.abandon()
        try:
            self.episode = None if error else self._episode(result)
        except (UserError, ValueError) as fault:
            error = fault
        self.errors += [error] if error else []
        if error and len(self.errors) <= self._workflow.retries:
            self._try()
        else:
            self.over = True
            self._heard.clear()

    def _episode(self, result: object) -> Episode:
        if self._turn and self._refused and not self._transcript.turns:
            raise UserError(
                f"its first prompt has {len(self._turn.tokens)} tokens, and an episode may have "
                f"{self._stage.max_length}; shorten it, or raise spec.data.maxTokens if the model has the room"
            )
        if not self._transcript.turns:
            raise UserError("it got no reply from the model; call chat, or the endpoint")
        return self._transcript.episode(*self._stage.program.reward_of(result), truncated=bool(self._refused))

    def _time_out(self) -> TimeoutError:
        error = TimeoutError(f"it ran for over {self._workflow.timeout_seconds} s, its spec.workflow.timeoutSeconds")
        error.add_note(f"It was at:\n{''.join(traceback.format_list(self._running.stack()))}".rstrip())
        return error
