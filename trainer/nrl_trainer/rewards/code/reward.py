"""The built-in reward `code`."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby, islice

from nrl_api.errors import UserError, one_line
from nrl_api.schema import quantity
from nrl_api.spec.rewards import Reward
from nrl_api.spec.sandbox import SandboxPoolSpec
from nrl_trainer.data.table import Row, Table
from nrl_trainer.data.values import decode_nested
from nrl_trainer.experience import Messages
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.models import thinking
from nrl_trainer.rewards.code import blocks, grading
from nrl_trainer.rewards.code.grading import Verdict
from nrl_trainer.rewards.code.row_tests import TEST_COLUMNS, RowTests, read_tests
from nrl_trainer.rewards.leases import RewardSandbox
from nrl_trainer.rewards.marked_answer import within_tags
from nrl_trainer.rewards.protocol import RewardFailure, RewardInput, RewardOutcome, RewardResources, Score
from nrl_trainer.rewards.replays import Batch, with_replays
from nrl_trainer.sandboxes.async_sandbox import in_thread

_DEFAULT_TIMEOUT_SECONDS = 10
_MAX_ROWS_CHECKED = 1000  # Every attempt parses their tests. Bad tests in a later row are a counted error of its step.

_Result = RewardOutcome | InfrastructureFault


class CodeReward:
    """A `RewardFn` that gives 1 if a completion's code passes its row's tests. Each completion gets a clean sandbox."""

    def __init__(self, reward: Reward, siblings: Sequence[Reward], settings: SandboxPoolSpec) -> None:
        """`siblings` are the rewards of its list, whose `format` says which tags completions use."""
        self._label = reward.curve
        self._seconds = reward.timeout_seconds or _DEFAULT_TIMEOUT_SECONDS
        self._settings = settings
        self._think_marks = [thinking.ThinkingMarks.of_tag(other.think_tag) for other in siblings if other.think_tag]
        self._answer_tags = [other.answer_tag for other in siblings if other.answer_tag]

    def problems(self, columns: Sequence[str], field: str) -> list[str]:
        del field
        if any(name in columns for name in TEST_COLUMNS):
            return []
        return [f"needs each row's tests in a column tests, test_list or test; the data has {', '.join(columns)}"]

    def require_tests(self, table: Table) -> None:
        """Refuses a set in whose first rows the tests are missing or could prove nothing. It runs none of them."""
        for index, row in enumerate(islice(table.rows, _MAX_ROWS_CHECKED)):
            prompt = decode_nested(row.get("prompt"))
            is_conversation = isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt)
            try:
                self._read_tests(row, prompt if is_conversation else str(prompt))
            except UserError as error:
                raise UserError(one_line(f"{table.locate(index)}: for the reward {self._label}, {error}")) from None

    def __call__(self, inputs: Sequence[RewardInput], resources: RewardResources) -> list[RewardOutcome]:
        outcomes: dict[int, RewardOutcome] = {}  # By the `id` of each input.
        tests_by_group: dict[int, RowTests] = {}
        for group, members in groupby(inputs, lambda reward_input: reward_input.group):
            first, *others = members
            try:
                tests_by_group[group] = self._read_tests(first.columns, first.prompt)
            except UserError as error:
                outcomes |= dict.fromkeys(map(id, (first, *others)), RewardFailure.of(error))
        batches = [[reward_input] for reward_input in inputs if id(reward_input) not in outcomes]
        results = with_replays(batches, partial(self._score_all, tests_by_group, resources), resources)
        outcomes |= {id(batch[0]): result for batch, result in zip(batches, results, strict=True)}
        return [outcomes[id(reward_input)] for reward_input in inputs]

    def _read_tests(self, columns: Row, prompt: str | Messages) -> RowTests:
        tests = read_tests(columns, prompt)
        max_output = self._settings.max_output
        if isinstance(tests, list) and any(len(case.output.encode()) > quantity.in_bytes(max_output) for case in tests):
            raise UserError(f"an expected output is longer than spec.sandbox.maxOutput, {max_output}; raise that")
        return tests

    def _score_all(
        self, tests_by_group: dict[int, RowTests], resources: RewardResources, batches: list[Batch]
    ) -> list[_Result]:
        """Scores as many completions at a time as the pool has sandboxes. Each batch is one completion."""
        waiting = deque(enumerate(batches))
        results: dict[int, _Result] = {}

        def score_waiting() -> None:
            while taken := _take(waiting):
                index, (reward_input,) = taken
                results[index] = self._score(reward_input, tests_by_group[reward_input.group], resources)

        try:
            for thread in [in_thread(score_waiting) for _ in range(min(len(batches), self._settings.size))]:
                thread.result()
        finally:
            waiting.clear()  # If the wait was interrupted, the threads begin no further completion.
        return [results[index] for index in range(len(batches))]

    def _score(self, reward_input: RewardInput, tests: RowTests, resources: RewardResources) -> _Result:
        try:
            verdict = self._verdict(reward_input, tests, resources)
        except InfrastructureFault as fault:
            return fault
        except (UserError, OSError) as error:  # Both come before any of the solution has run.
            return RewardFailure.of(error)
        return Score(float(verdict.passed), logged={self._label: verdict.reason or "passed"})

    def _verdict(self, reward_input: RewardInput, tests: RowTests, resources: RewardResources) -> Verdict:
        text = reward_input.text
        start = thinking.answer_start(
            text, starts_in_thinking=reward_input.starts_in_thinking, extra_marks=self._think_marks
        )
        if reward_input.truncated or start is None:
            return Verdict(False, "it is truncated" if reward_input.truncated else "its thinking never closes")
        code = blocks.solution_code(within_tags(text[start:], self._answer_tags) or text[start:])
        if not code.strip():
            return Verdict(False, "it has no Python code")
        with RewardSandbox.acquire(resources, self._settings, reward_input) as sandbox:
            if isinstance(tests, list):
                return grading.run_cases(sandbox, code, tests, self._seconds)
            return grading.run_source_tests(sandbox, code, tests, self._seconds, reward_input.seed)


def _take(waiting: deque[tuple[int, Batch]]) -> tuple[int, Batch] | None:
    with suppress(IndexError):
        return waiting.popleft()
    return None
