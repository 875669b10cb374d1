"""What a step learns from: rows as the model sees them, and the episodes that came of them."""

from dataclasses import dataclass, field
from typing import Any

from nrl_trainer.samples import Images, Sample

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Prompt:
    where: str  # Where the user finds the row.
    content: str | Messages  # As the row has it.
    tokens: list[int]
    columns: dict[str, Any]  # What rewards and workflows get.
    field: str = "train"  # Its set's, under `spec.data`, such as `mixture[1]` or `eval[0]`.
    images: Images = ()


@dataclass(frozen=True)
class Example:
    """A row for SFT, or for DPO."""

    where: str
    samples: tuple[Sample, ...]  # The demonstration, or the chosen side and the rejected.
    field: str = "train"


@dataclass(frozen=True)
class Episode:
    samples: tuple[Sample, ...]  # Several only where a workflow's turn did not go on from the tokens before it.
    text: str  # The last reply, after `data.replyPrefix`.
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


@dataclass(frozen=True)
class LengthLimit:
    """On an episode's length: of the reply, or in a workflow of the `whole` conversation."""

    tokens: int
    whole: bool = False

    def length(self, episode: Episode) -> int:
        return max(map(len, episode.samples)) if self.whole else episode.num_loss_tokens


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    episodes: list[Episode]
    limit: LengthLimit | None = None  # In a buffer, that of the run which sampled it.

    @property
    def rewards(self) -> list[float]:
        """Once it is scored."""
        return [episode.reward for episode in self.episodes if episode.reward is not None]
