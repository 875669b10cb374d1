"""One episode, through all of its tries, as its worker's scheduling thread sees it."""

import traceback

from nrl_api.errors import UserError, one_line
from nrl_trainer.debugging import CLOCK
from nrl_trainer.experience import Episode
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.rollout.episodes.messages import EpisodeError, EpisodeResult, EpisodeTask
from nrl_trainer.rollout.workflows.context import WorkflowContext
from nrl_trainer.rollout.workflows.episode_try import ServiceTimeout
from nrl_trainer.rollout.workflows.request_queue import OUT_OF_ROOM, ChatRequest, ChatResponse, TurnRequest
from nrl_trainer.rollout.workflows.threads import RunningCall
from nrl_trainer.rollout.workflows.transcript import Transcript, Turn
from nrl_trainer.samples import Completion, Request, derive_seed

# A workflow that is out of room or of turns gets so many empty responses, so that it can still come to its reward.
_MAX_EMPTY_RESPONSES = 100
# The wait before each replay. Together they last about as long as it takes to replace a pod on a new node.
_REPLAY_DELAY_SECONDS = (0, 0, 1, 2, 4, 8, 15, 30, 30, 30, 60, 60)


class EpisodeRunner:
    """Serves one episode's chat requests, one at a time. It does not end while an engine owes it a completion."""

    def __init__(self, context: WorkflowContext, task: EpisodeTask) -> None:
        self.request: Request | None = None  # The one that it needs an engine for.
        self.result: EpisodeResult | None = None  # Set once it is over.
        self.last_error: BaseException | None = None
        self._context = context
        self._task = task
        self._workflow_fn = context.workflow_fns[task.workflow_field]
        self._limits = self._workflow_fn.workflow
        self._errors: list[EpisodeError] = []
        self._faults: list[str] = []
        self._replay_at: float | None = None
        self._service_has_timed_out = False
        self._timed_until = CLOCK.now()
        # By turn. A retry that asks the same needs no engine, and so does not change what others are batched with.
        self._generated: dict[int, tuple[Request, Completion]] = {}
        self._start_try()

    @property
    def is_timed(self) -> bool:
        """Whether it is sure to go on within a limited time. A wait for an engine or a sandbox has no limit."""
        return not (self.request or self._try.is_waiting)

    def poll(self) -> None:
        """Takes up the workflow's next request, its end or its time-out."""
        if self.request or self.result:
            return
        if self._replay_at is not None:
            if CLOCK.now() >= self._replay_at:
                self._start_try()
            return
        pending = self._try.queue.peek()
        now = max(self._timed_until, pending.made_at) if pending else CLOCK.now()
        if not self._try.is_waiting:
            self._workflow_seconds += now - self._timed_until
        self._timed_until = now
        has_ended = self._call.outcome.done()  # Before `failure` is read, which is set before the call ends.
        if self._try.failure:
            self._end_try(self._try.failure)
        elif has_ended:
            error = self._call.outcome.exception()
            self._end_try(error and (self._try.fault_in(error) or error))
        elif self._workflow_seconds > self._limits.timeout_seconds:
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
        if response := self._try.queue.pop():
            response.set_result(self._transcript.record(self._turn, completion))

    def abort(self) -> None:
        """Ends the user's code of the current try, and gives back its sandbox."""
        was_waiting = self._try.queue.close()
        if not was_waiting:
            self._call.interrupt()
        self._context.revoke_key(self._try.queue)
        self._try.release_sandbox()

    def _start_try(self) -> None:
        context = self._context
        prompt = self._task.prompt
        self._replay_at = None
        self._try = context.new_try(prompt, timeouts_are_results=self._service_has_timed_out)
        self._transcript = Transcript(context.turn_tokenizer, prompt, context.chat.messages_of(prompt.content))
        self._turn: Turn | None = None
        self._num_empty_responses = 0
        self._workflow_seconds = 0.0  # Spent in the user's code, up to `_timed_until`.
        self._timed_until = CLOCK.now()
        self._call: RunningCall = context.start(
            self._workflow_fn, self._try, prompt, derive_seed(*self._task.seed, "random")
        )

    def _prepare_request(self, chat_request: TurnRequest) -> None:
        """Sets `request`, unless the chat request can be answered without an engine."""
        task = self._task
        turn_number = self._transcript.num_turns
        try:
            turn = self._transcript.prepare(chat_request)
        except Exception as error:  # noqa: BLE001 - the messages are the workflow's, so it gets the error
            self._respond(UserError(one_line(f"cannot make tokens of the messages: {error}", 400)))
            return
        if isinstance(chat_request, ChatRequest) and chat_request.only_counts:
            self._respond(ChatResponse(prompt_tokens=len(turn.tokens)))
            return
        self._turn = turn
        if turn_number >= self._limits.max_turns or len(turn.tokens) >= self._context.max_length:
            self._try.queue.truncated = True
            self._num_empty_responses += 1
            self._respond(ChatResponse(truncated=True, prompt_tokens=len(turn.tokens)))
            return
        self.request = Request(
            turn.tokens,
            derive_seed(*task.seed, turn_number),
            group=task.group,
            temperature=task.temperature,
            max_tokens=min(chat_request.max_tokens or task.max_new_tokens, task.max_new_tokens),
            stop=chat_request.stop,
            images=turn.images,
            eval_filter=task.eval_filter,
        )
        if turn_number in self._generated:
            earlier_request, completion = self._generated[turn_number]
            if earlier_request == self.request:
                self.deliver(completion)
                self._context.wakeup.set()

    def _respond(self, outcome: ChatResponse | UserError) -> None:
        """Answers the pending chat request without an engine."""
        self._timed_until = CLOCK.now()
        if response := self._try.queue.pop():
            if isinstance(outcome, UserError):
                response.set_exception(outcome)
            else:
                response.set_result(outcome)
        self._context.wakeup.set()

    def _end_try(self, error: BaseException | None) -> None:
        """Ends the episode, or has it tried again: after a fault of the infrastructure, or by `workflow.retries`."""
        outcome = self._call.outcome
        returned = outcome.result() if outcome.done() and not outcome.exception() else None
        self.abort()
        # An agent that the endpoint has ended for lack of room is truncated, and has not failed.
        if not error or (self._try.queue.truncated and OUT_OF_ROOM in str(error)):
            error = None
            try:
                self.result = EpisodeResult(self._build_episode(returned), self._errors, self._faults)
                return
            except (UserError, ValueError) as invalid:
                error = invalid
        is_fault = isinstance(error, InfrastructureFault)
        if is_fault and len(self._faults) < len(_REPLAY_DELAY_SECONDS):
            self._replay_at = CLOCK.now() + _REPLAY_DELAY_SECONDS[len(self._faults)]
            self._faults.append(one_line(str(error), 400))
            self._service_has_timed_out |= isinstance(error, ServiceTimeout)
            self._context.wakeup.set()
            return
        self.last_error = error
        self._errors.append(EpisodeError.of(error))
        if not is_fault and len(self._errors) <= self._limits.retries:
            self._start_try()
        else:
            self.result = EpisodeResult(None, self._errors, self._faults)

    def _build_episode(self, returned: object) -> Episode:
        if self._turn and self._num_empty_responses and not self._transcript.num_turns:
            raise UserError(
                f"its first prompt has {len(self._turn.tokens)} tokens, and an episode may have "
                f"{self._context.max_length}; shorten it, or raise spec.data.maxTokens if the model has the room"
            )
        if not self._transcript.num_turns:
            raise UserError("it got no completion from the model; call chat, or the endpoint")
        reward, parts = self._workflow_fn.reward_of(returned)
        return self._transcript.episode(reward, parts, truncated=bool(self._num_empty_responses))

    def _timeout_error(self) -> TimeoutError:
        field = f"spec.{self._workflow_fn.field}.timeoutSeconds"
        error = TimeoutError(f"it ran for over {self._limits.timeout_seconds} s, its {field}")
        error.add_note(f"It was at:\n{''.join(traceback.format_list(self._call.stack()))}".rstrip())
        return error
