"""Applies a family's weight rules, to find the shards of Hugging Face weights within a rank's parameters.

    a Megatron parameter ──`row_blocks`──> runs of rows, each of one weight ──`RowBlock.shards`──> shards

The first step undoes fusion and model parallelism. The second undoes the distributed optimizer's flat split.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nrl_trainer.backends.megatron.weight_rules import TensorSplit, WeightRule, rules_for
from nrl_trainer.hub.weight_files import Shape
from nrl_trainer.models.dimensions import head_size
from nrl_trainer.models.megatron_families import FAMILIES
from nrl_trainer.weights.shards import Shard


@dataclass(frozen=True)
class RankCoordinates:
    """Where a rank is in the parallel layout."""

    tp_rank: int
    tp_size: int
    expert_tp_rank: int
    expert_tp_size: int
    first_layer: int  # The first of its pipeline stage.
    first_expert: int  # The first that it holds under expert parallelism.


@dataclass(frozen=True)
class RowBlock:
    """A run of a parameter's rows that is one rectangular slice of one Hugging Face weight."""

    name: str
    global_shape: Shape
    offsets: Shape  # Where it begins in the weight.
    rows: range  # Where it lies in the parameter.
    width: int
    is_replica: bool = False

    def shards(self, flat: Tensor, start: int) -> Iterator[Shard]:
        """Yields the parts of this block that lie in `flat`, which is the flattened parameter from `start` on.

        The distributed optimizer's range may begin or end mid-row, so that can take up to three shards.
        """
        block_start = self.rows.start * self.width
        cursor = max(start, block_start)
        end = min(start + len(flat), self.rows.stop * self.width)
        while cursor < end:
            row, column = divmod(cursor - block_start, self.width)
            full_rows = 0 if column else (end - cursor) // self.width
            shape = (full_rows, self.width) if full_rows else (1, min(end - cursor, self.width - column))
            count = math.prod(shape)
            # A vector counts as one column, and so drops the second axis here.
            offsets = tuple(base + step for base, step in zip(self.offsets, (row, column), strict=False))
            tensor = flat[cursor - start : cursor - start + count].view(shape[: len(self.global_shape)])
            yield Shard(self.name, self.global_shape, offsets, tensor, self.is_replica)
            cursor += count


def row_blocks(hf_config: Any, coordinates: RankCoordinates, megatron_name: str, shape: Shape) -> list[RowBlock]:
    """The blocks that make up a parameter, which has this `shape` on the rank."""
    rule, indices = _match_rule(hf_config, megatron_name)
    expert = indices.get("expert", indices.get("grouped"))
    tp_rank = coordinates.tp_rank if expert is None else coordinates.expert_tp_rank
    tp_size = coordinates.tp_size if expert is None else coordinates.expert_tp_size
    is_tied = hf_config.tie_word_embeddings
    hf_names = [
        template.format(
            layer=coordinates.first_layer + indices.get("layer", 0) // 2,  # Megatron counts attention and MLP apart.
            expert=coordinates.first_expert + (expert or 0),
            head="model.embed_tokens" if is_tied else "lm_head",
        )
        for template in rule.hf_names
    ]
    height = shape[0]
    row_shape = shape[1:]  # Empty for a vector.
    width = math.prod(row_shape)
    row_origin = (0,) * len(row_shape)

    match rule.split:
        case TensorSplit.NONE:
            return [RowBlock(hf_names[0], shape, (0, *row_origin), range(height), width, is_replica=tp_rank > 0)]
        case TensorSplit.COLUMNS:
            return [RowBlock(hf_names[0], (height, width * tp_size), (0, tp_rank * width), range(height), width)]
        case TensorSplit.VOCABULARY:
            first_token = tp_rank * height
            rows = range(min(height, hf_config.vocab_size - first_token))
            # A tied output layer is the last stage's copy of the first stage's embedding.
            is_replica = is_tied and megatron_name.startswith("output_layer")
            global_shape = (hf_config.vocab_size, *row_shape)
            return [RowBlock(hf_names[0], global_shape, (first_token, *row_origin), rows, width, is_replica)]
        case TensorSplit.ROWS:
            groups_per_rank = 1
            block_heights = [height // len(hf_names)] * len(hf_names)
        case TensorSplit.HEADS:
            queries_per_key = hf_config.num_attention_heads // hf_config.num_key_value_heads
            groups_per_rank = hf_config.num_key_value_heads // tp_size
            block_heights = [head_size(hf_config) * heads for heads in (queries_per_key, 1, 1)]

    # A fused parameter is a stack of groups, each with one block of every weight.
    blocks = []
    row = 0
    for group in range(tp_rank * groups_per_rank, (tp_rank + 1) * groups_per_rank):
        for name, block_height in zip(hf_names, block_heights, strict=True):
            global_shape = (block_height * groups_per_rank * tp_size, *row_shape)
            offsets = (group * block_height, *row_origin)
            blocks.append(RowBlock(name, global_shape, offsets, range(row, row + block_height), width))
            row += block_height
    return blocks


def _match_rule(hf_config: Any, megatron_name: str) -> tuple[WeightRule, dict[str, int]]:
    """The parameter's rule, and the indices of the layer and the expert that its name holds."""
    for rule in rules_for(FAMILIES[hf_config.model_type]):
        if match := re.fullmatch(rule.megatron_name, megatron_name):
            return rule, {group: int(digits) for group, digits in match.groupdict().items() if digits}
    raise LookupError(f"no weight rule of {hf_config.model_type} matches the parameter {megatron_name}")
