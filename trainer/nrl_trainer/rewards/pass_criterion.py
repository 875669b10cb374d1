"""Decides by its rewards whether a completion passes, for pass@k."""

import re
from dataclasses import dataclass

from nrl_api.errors import UserError, suggestion
from nrl_api.spec.data import EvalSet
from nrl_api.spec.rewards import BUILT_IN, Reward
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.experience import Episode
from nrl_trainer.rewards.built_in import ANSWER_REWARDS
from nrl_trainer.rewards.results import SCORE

_RIGHT_OR_WRONG_REWARDS = (*ANSWER_REWARDS, "code")
_SHAPING_REWARDS = ("format", "length", "regex")
_SHAPING_NAME = re.compile("format|length|penalty", re.IGNORECASE)


@dataclass(frozen=True)
class PassCriterion:
    """Which reward of an evaluation set must reach which threshold for a completion to pass."""

    labels: list[str]  # The first that a completion has is tested, since a reward may not apply to every row.
    threshold: float
    only_the_workflow_scores: bool

    @classmethod
    def of(cls, eval_set: EvalSet, spec: TrainingSpec) -> "PassCriterion":
        rewards = eval_set.rewards or spec.rewards or []
        if eval_set.pass_label:
            subject = f"spec.data.eval: the passLabel of {eval_set.name}"
            require_known_label(eval_set.pass_label, rewards, spec, f"{subject} is none of its rewards")
            labels = [eval_set.pass_label]
        else:
            has_episodes = any(owner.workflow or owner.environment for owner in (eval_set, spec))
            labels = _default_labels(rewards, has_episodes=has_episodes)
        threshold = 1 if eval_set.pass_reward is None else eval_set.pass_reward
        return cls(labels, threshold, only_the_workflow_scores=not rewards)

    def passes(self, episode: Episode) -> bool:
        scores = episode.parts
        if self.only_the_workflow_scores and episode.reward is not None:
            scores = scores | {SCORE: episode.reward}
        value = next((scores[label] for label in self.labels if label in scores), None)
        return value is not None and value >= self.threshold


def _default_labels(rewards: list[Reward], *, has_episodes: bool) -> list[str]:
    """Returns the labels to test, best first. A reward that only shapes completions is tested if there is no other."""
    by_weight = sorted(rewards, key=lambda reward: -reward.weight)
    if answer_labels := [reward.curve for reward in by_weight if reward.name in _RIGHT_OR_WRONG_REWARDS]:
        return answer_labels
    candidates = [reward for reward in by_weight if not _is_shaping(reward)] or by_weight[:1]
    labels = [reward.curve for reward in candidates]
    return [SCORE, *labels] if has_episodes else labels


def _is_shaping(reward: Reward) -> bool:
    name = reward.label or reward.name.rpartition(":")[2]
    return reward.name in _SHAPING_REWARDS or reward.weight < 0 or bool(_SHAPING_NAME.search(name))


def require_known_label(label: str, rewards: list[Reward], spec: TrainingSpec, problem: str) -> None:
    """Refuses a label that cannot occur. The keys that a function or a workflow returns are not known yet."""
    reward_labels = [reward.curve for reward in rewards]
    function_prefixes = tuple(f"{reward.curve}." for reward in rewards if reward.name not in BUILT_IN)
    if not (label in reward_labels or label.startswith(function_prefixes) or spec.workflows):
        raise UserError(f"{problem}; {suggestion(label, reward_labels)}")
