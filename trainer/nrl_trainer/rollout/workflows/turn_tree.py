"""The turns of an episode as a tree, and the samples that it gives.

A turn's parent is the turn from whose very ids its prompt goes on. Each leaf ends one sample. A turn that several
samples have is learned in the one with the most turns, and the others have it in their prompt:

    1 ── 2 ── 4 ── 5      one sample, which learns 1, 2, 4 and 5
          └── 3           a side question, whose sample learns 3
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

from nrl_api.schema.base import Json
from nrl_trainer import arrays
from nrl_trainer.experience import Messages
from nrl_trainer.rollout.workflows.history import TurnEntries
from nrl_trainer.rollout.workflows.history_tools import tools_by_name
from nrl_trainer.rollout.workflows.template import TurnEnd
from nrl_trainer.rollout.workflows.tool_calls import ToolSchemas
from nrl_trainer.samples import Completion, Images, Routes, Sample


@dataclass(frozen=True)
class Conversation:
    """The messages up to a turn."""

    messages: Messages  # The last is the model's.
    tools: ToolSchemas
    end: TurnEnd
    entries: TurnEntries  # Of that turn alone.

    @cached_property
    def tools_by_name(self) -> dict[str, Json]:
        return tools_by_name(self.tools)


@dataclass(frozen=True, eq=False)
class RecordedTurn:
    """A turn that the model has taken."""

    number: int
    root_number: int  # That of the turn with which its conversation began.
    prompt: Sequence[int]
    completion: Completion
    images: Images
    conversation: Conversation | None  # A turn in token ids has none.
    children: list["RecordedTurn"] = field(default_factory=list, repr=False)

    @property
    def num_tokens(self) -> int:
        return len(self.prompt) + len(self.completion.tokens)

    def is_start_of(self, tokens: Sequence[int]) -> bool:
        has_completion = tokens[len(self.prompt) : self.num_tokens] == self.completion.tokens
        return has_completion and tokens[: len(self.prompt)] == self.prompt


def samples_of(turns: list[RecordedTurn]) -> list[Sample]:
    """Returns the samples of all turns of an episode, in the order in which they began."""
    depths: dict[RecordedTurn, int] = {}
    successors: dict[RecordedTurn, RecordedTurn] = {}
    for turn in reversed(turns):
        depths[turn] = 1
        if turn.children:
            successors[turn] = max(reversed(turn.children), key=depths.__getitem__)
            depths[turn] += depths[successors[turn]]
    continuing = set(successors.values())
    samples = []
    for first in (turn for turn in turns if turn not in continuing):
        chain = [first]
        while chain[-1] in successors:
            chain.append(successors[chain[-1]])
        samples.append(_sample_of(chain))
    return samples


def _sample_of(chain: list[RecordedTurn]) -> Sample:
    """Joins turns, each of which goes on from the one before. The tokens between them are not learned."""
    prompt = chain[0].prompt
    completions = [turn.completion for turn in chain]
    logprobs: list[float] = []
    loss_mask: list[bool] = []
    kept_counts: list[int] = []
    oldest_version = min(completion.weight_version for completion in completions)
    version_changes: list[tuple[int, int]] = []
    for turn in chain:
        turn_start = len(turn.prompt) - len(prompt)
        for start, version in ((0, turn.completion.weight_version), *turn.completion.version_changes):
            if version != (version_changes[-1][1] if version_changes else oldest_version):
                version_changes.append((turn_start + start, version))
        num_between = turn_start - len(loss_mask)
        logprobs += [0.0] * num_between + list(turn.completion.logprobs)
        loss_mask += [False] * num_between + [True] * len(turn.completion.tokens)
        kept_counts += [0] * num_between + list(turn.completion.kept_counts or ())
    routes = [completion.routes for completion in completions if completion.routes]
    joined = replace(
        completions[-1],
        tokens=arrays.join_ints([chain[-1].prompt[len(prompt) :], completions[-1].tokens]),
        logprobs=logprobs,
        loss_mask=loss_mask,
        kept_counts=kept_counts if all(completion.kept_counts for completion in completions) else None,
        truncated=any(completion.truncated for completion in completions),
        routes=reduce(Routes.extended, routes) if len(routes) == len(chain) else None,
        weight_version=oldest_version,
        version_changes=tuple(version_changes),
    )
    return Sample(prompt, joined, chain[0].images)
