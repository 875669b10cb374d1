"""Works out how many tokens a row may have, and which field of the manifest says so."""

from dataclasses import dataclass

from nrl_api.spec.data import EvalSet
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.data.columns.roles import DataUse


@dataclass(frozen=True)
class TokenLimit:
    """A number of tokens, with the field of the manifest that sets it."""

    tokens: int
    field: str


@dataclass(frozen=True)
class TokenLimits:
    """The limits on the rows of one data set."""

    prompt: TokenLimit
    total: TokenLimit  # For a prompt together with the completion that is learned.
    overlong: str  # What becomes of a row past a limit: drop, truncate, truncate-left or fail.

    @classmethod
    def of(cls, spec: TrainingSpec, field: str, use: DataUse, context_length: int | None) -> "TokenLimits":
        """Returns the lowest limits that the manifest and the model's context set for `spec.data.<field>`."""
        prompt_limits = [TokenLimit(spec.data.max_prompt_tokens, "spec.data.maxPromptTokens")]
        total_limits = [TokenLimit(spec.data.max_tokens, "spec.data.maxTokens")]
        if context_length:
            total_limits.append(TokenLimit(context_length, "spec.model.name"))
        if use == "prompts":  # The prompt must leave room for what is generated.
            prompt_limits.append(TokenLimit(spec.max_episode_tokens - 1, "spec.data.maxTokens"))
            if context_length:
                completion = _completion_limit(spec, field)
                prompt_limits.append(TokenLimit(context_length - completion.tokens, completion.field))
        return cls(
            prompt=min(prompt_limits, key=lambda limit: limit.tokens),
            total=min(total_limits, key=lambda limit: limit.tokens),
            overlong=spec.data.overlong,
        )


def _completion_limit(spec: TrainingSpec, field: str) -> TokenLimit:
    data_set = spec.data.sets.get(field)
    if isinstance(data_set, EvalSet) and data_set.max_new_tokens:
        return TokenLimit(data_set.max_new_tokens, f"spec.data.{field}.maxNewTokens")
    return TokenLimit(spec.rollout.max_new_tokens, "spec.rollout.maxNewTokens")
