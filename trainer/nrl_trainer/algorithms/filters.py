"""Which groups a batch keeps, and what a reply loses for its length."""

from collections.abc import Sequence

from nrl_api.spec.algorithm import OverlongPenalty


def keep_all() -> bool:
    return True


def dynamic(rewards: Sequence[float]) -> bool:
    """DAPO's: a group of equal rewards teaches nothing."""
    return len(set(rewards)) > 1


def overlong_penalty(length: int, limit: int, rule: OverlongPenalty) -> float:
    """DAPO's soft punishment, which grows evenly over the last tokens before the limit."""
    margin = rule.share * limit
    return rule.factor * min(1.0, max(0.0, length - limit + margin) / margin) if margin else 0.0
