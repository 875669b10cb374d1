"""Which groups a batch keeps, and what a completion loses for its length."""

from collections.abc import Sequence

from nrl_api.spec.algorithm import OverlongPenalty


def keep_all() -> bool:
    """Keeps every group."""
    return True


def dynamic(rewards: Sequence[float]) -> bool:
    """Keeps a group only if its rewards differ, as DAPO does: equal ones give no gradient."""
    return len(set(rewards)) > 1


def overlong_penalty(length: int, limit: int, rule: OverlongPenalty) -> float:
    """Returns DAPO's soft punishment, which grows evenly over the last tokens before the limit."""
    margin = rule.share * limit
    if not margin:
        return 0.0
    tokens_into_margin = max(0.0, length - limit + margin)
    return rule.factor * min(1.0, tokens_into_margin / margin)
