"""One episode, through all of its tries, as the main thread sees it."""

import traceback

from nrl_api.errors import UserError, one_line
from nrl_trainer.debugging import CLOCK
from nrl_trainer.experience import Episode
from nrl_trainer.rollout.sampler import RolloutRequest
from nrl_trainer.rollout.workflows.context import WorkflowContext
from nrl_trainer.rollout.workflows.request_queue import ChatRequest, ChatResponse, RequestQueue
from nrl_trainer.rollout.workflows.transcript import Transcript, Turn
from nrl_trainer.samples import Completion, Request, derive_seed

# A workflow that is out of room or of turns gets so many empty responses, so that it can still come to its reward.
_MAX_EMPTY_RESPONSES = 100


class EpisodeRunner:
    """Serves one episode's chat requests, one at a time. It does not end while an engine owes it a completion."""

    def __init__(self, context: WorkflowContext, rollout_request: RolloutRequest, row: int, number: int) -> None:
        self.row = row
        self.number = number  # Within the row's group.
        self.prompt = rollout_request.prompts[row]
        self.request: Request | None = None  # The one that it needs an engine for.
        self.episode: Episode | None = None  # Set if it has ended well.
        self.errors: list[Exception] = []  # One for each try that failed.
        self.is_over = False
        self._context = context
        self._rollout_request = rollout_request
        self._workflow = context.workflow_fn.workflow
        self._seed = (*rollout_request.seed, row, number)
        # By turn. A retry that asks the same needs no engine, and so does not change what others are batched with.
        self._generated: dict[int, tuple[Request, Completion]] = {}
        self._start_try()

    def _start_try(self) -> None:
        context = self._context
        self._queue = RequestQueue(context.wakeup)
        self._transcript = Transcript(
            context.turn_tokenizer, self.prompt, context.chat.messages_of(self.prompt.content)
        )
        self._turn: Turn | None = None
        self._num_empty_responses = 0
        self._workflow_seconds = 0.0  # Spent in the user's code, up to `_timed_until`.
        self._timed_until = CLOCK.now()
        self._call = context.start(self._queue, self.prompt, derive_seed(*self._seed, "random"))

    def poll(self) -> None:
        """Takes up the workflow's next request, its end or its time-out."""
        if self.request or self.is_over:
            return
        pending = self._queue.peek()
        now = max(self._timed_until, pending.made_at) if pending else CLOCK.now()
        self._workflow_seconds += now - self._timed_until
        self._timed_until = now
        if self._call.outcome.done():
            error = self._call.outcome.exception()
            self._end_try(error if isinstance(error, Exception) else None)
        elif self._workflow_seconds > self._workflow.timeout_seconds:
            self._end_try(self._timeout_error())
        elif pending and self._num_empty_responses >= _MAX_EMPTY_RESPONSES:
            self._end_try(None)
        elif pending:
            self._prepare_request(pending.request)

    def deliver(self, completion: Completion) -> None:
        """Gives the workflow the completion of `request`."""
        assert self.request, "it waits for one"
        assert self._turn, "each request has a turn"
        self._generated[self._transcript.num_turns] = (self.request, completion)
        self.request = None
        self._timed_until = CLOCK.now()
        # A completion that nobody waits for any more had no effect, and is not learned.
        if response := self._queue.pop():
            response.set_result(self._transcript.record(self._turn, completion))

    def abort(self) -> None:
        """Ends the user's code of the current try."""
        was_waiting = self._queue.close()
        if not was_waiting:
            self._call.interrupt()
        self._context.revoke_key(self._queue)

    def _prepare_request(self, chat_request: ChatRequest) -> None:
        """Sets `request`, unless the chat request can be answered without an engine."""
        turn_number = self._transcript.num_turns
        try:
            turn = self._transcript.prepare(chat_request)
        except Exception as error:  # noqa: BLE001 - the messages are the workflow's, so it gets the error
            self._respond(UserError(one_line(f"cannot make tokens of the messages: {error}", 400)))
            return
        self._turn = turn
        if turn_number >= self._workflow.max_turns or len(turn.tokens) >= self._context.max_length:
            self._queue.truncated = True
            self._num_empty_responses += 1
            self._respond(ChatResponse(truncated=True, prompt_tokens=len(turn.tokens)))
            return
        max_new_tokens = self._rollout_request.max_new_tokens or self._context.spec.rollout.max_new_tokens
        self.request = Request(
            turn.tokens,
            derive_seed(*self._seed, turn_number),
            group=self._rollout_request.rotation + self.row,
            temperature=self._rollout_request.temperature,
            max_tokens=min(chat_request.max_tokens or max_new_tokens, max_new_tokens),
            stop=chat_request.stop,
            images=turn.images,
            eval_filter=self._rollout_request.eval_filter,
        )
        if turn_number in self._generated:
            earlier_request, completion = self._generated[turn_number]
            if earlier_request == self.request:
                self.deliver(completion)
                self._context.wakeup.set()

    def _respond(self, outcome: ChatResponse | UserError) -> None:
        """Answers the pending chat request without an engine."""
        self._timed_until = CLOCK.now()
        if response := self._queue.pop():
            if isinstance(outcome, UserError):
                response.set_exception(outcome)
            else:
                response.set_result(outcome)
        self._context.wakeup.set()

    def _end_try(self, error: Exception | None) -> None:
        """Ends the episode, or starts another try if this one failed and `workflow.retries` allows it."""
        outcome = self._call.outcome
        returned = outcome.result() if outcome.done() and not outcome.exception() else None
        self.abort()
        if not error:
            try:
                self.episode = self._build_episode(returned)
            except (UserError, ValueError) as invalid:
                error = invalid
        if error:
            self.errors.append(error)
        if error and len(self.errors) <= self._workflow.retries:
            self._start_try()
        else:
            self.is_over = True
            self._generated.clear()

    def _build_episode(self, returned: object) -> Episode:
        if self._turn and self._num_empty_responses and not self._transcript.num_turns:
            raise UserError(
                f"its first prompt has {len(self._turn.tokens)} tokens, and an episode may have "
                f"{self._context.max_length}; shorten it, or raise spec.data.maxTokens if the model has the room"
            )
        if not self._transcript.num_turns:
            raise UserError("it got no completion from the model; call chat, or the endpoint")
        reward, parts = self._context.workflow_fn.reward_of(returned)
        return self._transcript.episode(reward, parts, truncated=bool(self._num_empty_responses))

    def _timeout_error(self) -> TimeoutError:
        error = TimeoutError(f"it ran for over {self._workflow.timeout_seconds} s, its spec.workflow.timeoutSeconds")
        error.add_note(f"It was at:\n{''.join(traceback.format_list(self._call.stack()))}".rstrip())
        return error
