"""Works out how many tokens a row may have, and which field of the manifest says so."""

from dataclasses import dataclass

from nrl_api.spec.root import TrainingSpec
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
    overlong: str  # What becomes of a row past a limit: drop, truncate or fail.

    @classmethod
    def of(cls, spec: TrainingSpec, use: DataUse, context_length: int | None) -> "TokenLimits":
        """Returns the lowest limits that the manifest and the model's context set."""
        prompt_limits = [TokenLimit(spec.data.max_prompt_tokens, "spec.data.maxPromptTokens")]
        total_limits = [TokenLimit(spec.data.max_tokens, "spec.data.maxTokens")]
        if context_length:
            total_limits.append(TokenLimit(context_length, "spec.model.name"))
        if use == "prompts":  # The prompt must leave room for what is generated.
            prompt_limits.append(TokenLimit(spec.max_episode_tokens - 1, "spec.data.maxTokens"))
            if context_length:
                room = context_length - spec.rollout.max_new_tokens
                prompt_limits.append(TokenLimit(room, "spec.rollout.maxNewTokens"))
        return cls(
            prompt=min(prompt_limits, key=lambda limit: limit.tokens),
            total=min(total_limits, key=lambda limit: limit.tokens),
            overlong=spec.data.overlong,
        )
