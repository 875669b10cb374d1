"""Applies a family's rules: finds the pieces of the model's weights in a rank's parameters."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nrl_trainer.backends.megatron.weight_rules import Split, rules_for
from nrl_trainer.hub.weight_files import Shape
from nrl_trainer.models.dimensions import head_size
from nrl_trainer.models.megatron_families import FAMILIES
from nrl_trainer.weights.shards import Shard


@dataclass(frozen=True)
class RankCoordinates:
    """A rank's place in the layout. The pairs are (rank, ranks)."""

    tensor: tuple[int, int]
    expert_tensor: tuple[int, int]
    first_layer: int
    first_expert: int


@dataclass(frozen=True)
class RowBlock:
    """Rows of a parameter that are one box of one weight."""

    name: str
    global_shape: Shape
    offsets: Shape
    rows: range  # In the parameter.
    width: int
    is_replica: bool

    def shards(self, shard: Tensor, start: int) -> Iterator[Shard]:
        """The distributed optimizer gives a rank the flat numbers from `start` on, which may begin or end mid-row."""
        origin = self.rows.start * self.width
        at = max(start, origin)
        end = min(start + len(shard), self.rows.stop * self.width)
        while at < end:
            row, column = divmod(at - origin, self.width)
            rows = 0 if column else (end - at) // self.width
            size = (rows, self.width) if rows else (1, min(end - at, self.width - column))
            dimensions = len(self.global_shape)
            corner = tuple(a + b for a, b in zip(self.offsets, (row, column), strict=False))
            tensor = shard[at - start : at - start + math.prod(size)].view(size[:dimensions])
            yield Shard(self.name, self.global_shape, corner, tensor, self.is_replica)
            at += math.prod(size)


def blocks(config: Any, position: RankCoordinates, parameter: str, shape: Shape) -> list[RowBlock]:
    rule, match = next(
        (rule, match)
        for rule in rules_for(FAMILIES[config.model_type])
        if (match := re.fullmatch(rule.ours, parameter))
    )
    numbers = {key: int(value) for key, value in match.groupdict().items() if value}
    expert = numbers.get("expert", numbers.get("grouped"))
    rank, ranks = position.tensor if expert is None else position.expert_tensor
    tied = config.tie_word_embeddings
    names = [
        name.format(
            layer=position.first_layer + numbers.get("layer", 0) // 2,  # Megatron counts attention and MLP apart.
            expert=position.first_expert + (expert or 0),
            head="model.embed_tokens" if tied else "lm_head",
        )
        for name in rule.theirs
    ]
    height = shape[0]
    rest = shape[1:]
    width = math.prod(shape[1:])
    left = (0,) * len(rest)

    match rule.split:
        case Split.NONE:
            return [RowBlock(names[0], shape, (0, *left), range(height), width, is_replica=rank > 0)]
        case Split.COLUMNS:
            return [RowBlock(names[0], (height, width * ranks), (0, rank * width), range(height), width, False)]
        case Split.VOCABULARY:
            rows = range(min(height, config.vocab_size - rank * height))
            copy = tied and parameter.startswith("output_layer")  # The last stage's, of the first one's embedding.
            return [RowBlock(names[0], (config.vocab_size, *rest), (rank * height, *left), rows, width, copy)]
        case Split.ROWS:
            groups = 1
            sizes = [height // len(names)] * len(names)
        case Split.HEADS:
            queries = config.num_attention_heads // config.num_key_value_heads
            groups = config.num_key_value_heads // ranks
            sizes = [head_size(config) * n for n in (queries, 1, 1)]
    found = []
    row = 0
    for group in range(rank * groups, (rank + 1) * groups):
        for name, size in zip(names, sizes, strict=True):
            whole = (size * groups * ranks, *rest)
            found.append(RowBlock(name, whole, (group * size, *left), range(row, row + size), width, False))
            row += size
    return found
