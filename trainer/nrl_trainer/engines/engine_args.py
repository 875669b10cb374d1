"""Whether a run's `engineArgs` leave room for a feature of vLLM."""

from collections.abc import Mapping

from nrl_api.spec.rollout import Rollout


def conflict(rollout: Rollout, compatible_values: Mapping[str, tuple[object, ...]]) -> str | None:
    """Returns a clause that names the first argument that is set to none of its compatible values, if any is."""
    arguments = rollout.engine_args or {}
    for name, values in compatible_values.items():
        if name in arguments and arguments[name] not in values:
            return f"spec.rollout.engineArgs sets {name}"
    return None
