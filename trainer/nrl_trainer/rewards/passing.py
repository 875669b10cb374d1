"""Which reward says whether a completion passes, for pass@k."""

import re
from dataclasses import dataclass

from nrl_api.errors import UserError, suggestion
from nrl_api.spec.data import EvalSet
from nrl_api.spec.rewards import BUILT_IN, Reward
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.experience import Episode
from nrl_trainer.rewards.built_in import NEED_ANSWERS
from nrl_trainer.rewards.results import SCORE

_SHAPING = ("format", "length", "regex")
_NAMED_AS_SHAPING = re.compile("format|length|penalty", re.IGNORECASE)


@dataclass(frozen=True)
class PassTest:
    labels: list[str]  # The first that a completion has is tested, since a reward may not apply to every row.
    threshold: float
    only_the_workflow_scores: bool

    @classmethod
    def of(cls, held_out: EvalSet, spec: TrainingSpec) -> "PassTest":
        rewards = held_out.rewards or spec.rewards or []
        if held_out.pass_label:
            _require_known(held_out, rewards, spec)
        labels = [held_out.pass_label] if held_out.pass_label else _default_labels(rewards, spec)
        threshold = 1 if held_out.pass_reward is None else held_out.pass_reward
        return cls(labels, threshold, only_the_workflow_scores=not rewards)

    def passes(self, episode: Episode) -> bool:
        parts = episode.parts
        if self.only_the_workflow_scores and episode.reward is not None:
            parts = parts | {SCORE: episode.reward}
        value = next((parts[label] for label in self.labels if label in parts), None)
        return value is not None and value >= self.threshold


def _default_labels(rewards: list[Reward], spec: TrainingSpec) -> list[str]:
    """A reward that only shapes the completion is tested only where there is no other."""
    by_weight = sorted(rewards, key=lambda reward: -reward.weight)
    if answers := [reward.curve for reward in by_weight if reward.name in NEED_ANSWERS]:
        return answers
    labels = [SCORE] if spec.workflow else []
    others = [reward.curve for reward in by_weight if not _only_shapes(reward)]
    return labels + (others or [reward.curve for reward in by_weight[:1]])


def _only_shapes(reward: Reward) -> bool:
    name = reward.label or reward.name.rpartition(":")[2]
    return reward.name in _SHAPING or reward.weight < 0 or bool(_NAMED_AS_SHAPING.search(name))


def _require_known(held_out: EvalSet, rewards: list[Reward], spec: TrainingSpec) -> None:
    """The keys that a function or a workflow returns are not known before it runs."""
    label = held_out.pass_label or ""
    known = [reward.curve for reward in rewards]
    of_functions = tuple(f"{reward.curve}." for reward in rewards if reward.name not in BUILT_IN)
    if not (label in known or label.startswith(of_functions) or spec.workflow):
        problem = f"spec.data.eval: the passLabel of {held_out.name} is none of its rewards"
        raise UserError(f"{problem}; {suggestion(label, known)}")
