"""What a step learns from: rows as the model sees them, and the episodes that came of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nrl_api.errors import UserError, suggestion
from nrl_trainer import arrays
from nrl_trainer.samples import Images, Sample, VersionSpan

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Prompt:
    """A row for which the policy generates."""

    where: str  # Where the user finds the row, for messages.
    content: str | Messages  # As the row has it.
    tokens: Sequence[int]
    columns: dict[str, Any]  # What rewards and workflows get.
    field: str = "train"  # That of its data set, under `spec.data`, such as `mixture[1]` or `eval[0]`.
    images: Images = ()
    row_index: int | None = None  # Among all rows of its data set, counted from 0. A buffer does not store it.

    def __post_init__(self) -> None:
        arrays.compact_field(self, "tokens", arrays.ints)


@dataclass(frozen=True)
class Example:
    """A row for SFT, or for DPO."""

    where: str
    samples: tuple[Sample, ...]  # The demonstration, or the chosen side and the rejected.
    field: str = "train"


@dataclass(frozen=True)
class Episode:
    """One rollout of a prompt: a single completion, or all turns of a workflow."""

    samples: tuple[Sample, ...]  # Several only where a workflow's turn did not go on from the tokens before it.
    text: str  # The last completion, after `data.replyPrefix`.
    messages: Messages | None = None  # All that a workflow added to the prompt.
    reward: float | None = None  # Until it is scored, None or a workflow's own.
    parts: dict[str, float] = field(default_factory=dict)  # Of the reward, by name and before their weights.
    starts_in_thinking: bool = False  # Whether the chat template opened the thinking with which `text` begins.
    extra: dict[str, Any] = field(default_factory=dict)  # What reward functions gave to `log_extra`.

    @property
    def num_loss_tokens(self) -> int:
        return sum(sample.completion.num_loss_tokens for sample in self.samples)

    @property
    def truncated(self) -> bool:
        return any(sample.completion.truncated for sample in self.samples)

    @property
    def weight_version(self) -> int:
        return min(sample.completion.weight_version for sample in self.samples)

    @property
    def version_spans(self) -> list[VersionSpan]:
        return [span for sample in self.samples for span in sample.completion.version_spans]


@dataclass(frozen=True)
class LengthLimit:
    """The most tokens that an episode may have: in its completion, or with `whole` in all of its conversation."""

    tokens: int
    whole: bool = False

    def length(self, episode: Episode) -> int:
        return max(map(len, episode.samples)) if self.whole else episode.num_loss_tokens


@dataclass(frozen=True)
class Group:
    """The episodes of one prompt, whose rewards an advantage may compare."""

    prompt: Prompt
    episodes: list[Episode]
    limit: LengthLimit | None = None  # In a batch, that of its data set in the run which sampled it.

    @property
    def rewards(self) -> list[float]:
        """Those of the episodes that have been scored."""
        return [episode.reward for episode in self.episodes if episode.reward is not None]

    def lacks_reward(self, label: str | None, reward_labels: set[str]) -> bool:
        """Whether `label` belongs to one of those rewards, and that did not apply to some episode."""
        owners = [owner for owner in reward_labels if label and f"{label}.".startswith(f"{owner}.")]
        return any(owner not in episode.parts for owner in owners for episode in self.episodes)

    def rewards_by(self, label: str | None, label_field: str) -> list[float]:
        """Returns one part of each episode's reward, or without a label the whole. `label_field` is for the error."""
        if not label:
            return self.rewards
        for episode in self.episodes:
            if label not in episode.parts:
                hint = suggestion(label, episode.parts) if episode.parts else "its reward has no parts, so remove it"
                raise UserError(f"{label_field}: a completion of {self.prompt.where} has no {label}; {hint}")
        return [episode.parts[label] for episode in self.episodes]
