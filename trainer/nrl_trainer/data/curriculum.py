"""Draws the rows that have been too easy or too hard more seldom.

It goes through the data in its usual order, and takes each row with a chance that follows from the row's streak: the
number of times in succession that it was too easy or too hard. So a position in that order, the streaks, and the
positions that are chosen but not yet learned from are all of its state.
"""

import base64
import zlib
from collections.abc import Collection, Iterable, Iterator
from statistics import fmean

from nrl_api.schema.base import Json
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.data.dataset import RowSource
from nrl_trainer.experience import Group, Prompt
from nrl_trainer.samples import derive_seed

_MAX_STREAK = 255  # A row's is one byte.
_CHANCE_STEPS = 2**32
_POSITIONS_AT_ONCE = 64


class CurriculumOrder:
    """The order of prompts under `data.curriculum`, from a cursor on. The cursor counts the prompts that were drawn.

    It chooses as many rounds ahead as the engines may generate, at the moment when an earlier round is recorded. So no
    choice depends on when the engines are asked, and a resumed run makes the same ones.
    """

    def __init__(self, spec: TrainingSpec, rows: RowSource[Prompt], cursor: int, stored: Json | None) -> None:
        """`stored` is the result of `state` at that cursor, or None at the start."""
        assert spec.data.curriculum, "the run has one"
        self._settings = spec.data.curriculum
        self._spec = spec
        self._rows = rows
        stored = stored or {"position": cursor, "chosen": [], "streaks": {}}
        self._position: int = stored["position"]  # The next to consider, in the order of `rows`.
        self._chosen: list[int] = list(stored["chosen"])  # The positions of the prompts from the cursor on.
        # By the field of each data set, and then by the index of each row. Rows past the end have no streak.
        self._streaks = {field: _decode(text) for field, text in stored["streaks"].items()}
        self._num_considered = 0
        self._num_skipped = 0
        self._choose_ahead()

    @property
    def state(self) -> Json:
        streaks = {field: _encode(streaks) for field, streaks in self._streaks.items()}
        return {"position": self._position, "chosen": list(self._chosen), "streaks": streaks}

    @property
    def skipped_share(self) -> float:
        """The share of the rows that this object has considered and not taken."""
        return self._num_skipped / max(1, self._num_considered)

    def upcoming(self, count: int) -> list[int]:
        """Returns the positions of the next `count` prompts, in the order of the data."""
        assert count <= len(self._chosen), "those prompts have been chosen"
        return self._chosen[:count]

    def finish_round(self, groups: Iterable[Group], positions: Collection[int]) -> None:
        """Records how the prompts at those positions have gone. A row without a score keeps its streak."""
        reward_labels = self._spec.reward_labels
        for group in groups:
            if group.lacks_reward(self._settings.metric, reward_labels):
                continue
            row_index = group.prompt.row_index
            assert row_index is not None, "the prompt came from a data set"
            streaks = self._streaks.setdefault(group.prompt.field, bytearray())
            streaks.extend(bytes(max(0, row_index + 1 - len(streaks))))
            streaks[row_index] = min(streaks[row_index] + 1, _MAX_STREAK) if self._is_too_easy_or_hard(group) else 0
        finished = set(positions)
        self._chosen = [position for position in self._chosen if position not in finished]
        self._choose_ahead()

    def _is_too_easy_or_hard(self, group: Group) -> bool:
        settings = self._settings
        rewards = group.rewards_by(settings.metric, "spec.data.curriculum.metric")
        are_all_equal = len(rewards) > 1 and min(rewards) == max(rewards)
        is_too_hard = settings.hard_below is not None and fmean(rewards) < settings.hard_below
        is_too_easy = settings.easy_above is not None and fmean(rewards) > settings.easy_above
        return are_all_equal or is_too_hard or is_too_easy

    def _choose_ahead(self) -> None:
        needed = (self._spec.rollout.max_staleness + 1) * self._spec.round_size
        upcoming_rows = self._rows_from(self._position)
        while len(self._chosen) < needed:
            field, row_index = next(upcoming_rows)
            draw = derive_seed(self._spec.training.seed, "curriculum", self._position) % _CHANCE_STEPS / _CHANCE_STEPS
            if draw < self._chance(field, row_index):
                self._chosen.append(self._position)
            else:
                self._num_skipped += 1
            self._num_considered += 1
            self._position += 1

    def _rows_from(self, position: int) -> Iterator[tuple[str, int]]:
        while True:
            yield from self._rows.identify(position, _POSITIONS_AT_ONCE)
            position += _POSITIONS_AT_ONCE

    def _chance(self, field: str, row_index: int) -> float:
        streaks = self._streaks.get(field, b"")
        streak = streaks[row_index] if row_index < len(streaks) else 0
        return max(self._settings.min_chance, self._settings.decay**streak)


def _encode(streaks: bytearray) -> str:
    return base64.b64encode(zlib.compress(streaks, level=1)).decode()


def _decode(text: str) -> bytearray:
    return bytearray(zlib.decompress(base64.b64decode(text)))
