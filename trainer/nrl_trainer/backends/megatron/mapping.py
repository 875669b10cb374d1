"""Applies a family's weight rules, to find the shards of Hugging Face weights within a rank's parameters.

    a Megatron parameter ──`place`──> runs of rows, each of one weight ──`RowBlock.shards`──> shards

The first step undoes fusion and model parallelism. The second undoes the distributed optimizer's flat split.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from nrl_trainer.hub.weight_files import Shape, WeightHeaders
from nrl_trainer.models.megatron.description import ModelDescription
from nrl_trainer.models.megatron.weight_rules import RowRun, StoredForm, TensorSplit, WeightRule
from nrl_trainer.weights.shards import Shard


@dataclass(frozen=True)
class RankCoordinates:
    """Where a rank is in the parallel layout."""

    tp_rank: int
    tp_size: int
    expert_tp_rank: int
    expert_tp_size: int
    expert_rank: int
    expert_size: int


class ExtraAxis(NamedTuple):
    """An axis that a weight has in the files besides its rows and columns, such as that of the experts."""

    position: int
    size: int
    offset: int  # Where the block lies along it.


@dataclass(frozen=True)
class RowBlock:
    """A run of a parameter's rows that is one rectangular slice of one Hugging Face weight."""

    name: str
    global_shape: Shape
    offsets: Shape  # Where it begins in the weight.
    rows: range  # Where it lies in the parameter.
    width: int
    is_replica: bool = False
    # These two turn the matrix, to which the shape and the offsets above refer, into the tensor of the files.
    is_transposed: bool = False
    extra_axis: ExtraAxis | None = None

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
            yield self._as_stored(Shard(self.name, self.global_shape, offsets, tensor, self.is_replica))
            cursor += count

    def _as_stored(self, shard: Shard) -> Shard:
        shape = list(shard.global_shape)
        offsets = list(shard.offsets)
        tensor = shard.tensor
        if self.is_transposed:
            shape.reverse()
            offsets.reverse()
            tensor = tensor.T
        if axis := self.extra_axis:
            shape.insert(axis.position, axis.size)
            offsets.insert(axis.position, axis.offset)
            tensor = tensor.unsqueeze(axis.position)
        return replace(shard, global_shape=tuple(shape), offsets=tuple(offsets), tensor=tensor)


class Placement(NamedTuple):
    """How tensor parallelism divides a parameter, and the blocks that a rank's part of it is made of."""

    split: TensorSplit
    blocks: list[RowBlock]


class _MatchedRule(NamedTuple):
    rule: WeightRule
    hf_names: list[str]
    expert: int | None  # Among all experts of the layer.


class WeightMapping:
    """Places one rank's parameters within the weights of a model's files."""

    def __init__(
        self,
        description: ModelDescription,
        coordinates: RankCoordinates,
        files: WeightHeaders,
        *,
        is_tied: bool,
    ) -> None:
        self._description = description
        self._coordinates = coordinates
        self._files = files
        self._is_tied = is_tied
        prefixes = description.prefixes
        self._prefix = next((prefix for prefix in prefixes if f"{prefix}.norm.weight" in files), prefixes[0])
        self._num_experts = description.experts.count if description.experts else 0

    @property
    def embedding_name(self) -> str:
        return f"{self._prefix}.embed_tokens.weight"

    def module_name(self, hf_name: str) -> str:
        """The name, in transformers' model, of the layer that has this weight of the files."""
        return hf_name.replace(self._prefix, self._description.prefixes[0], 1).removesuffix(".weight")

    def place(self, megatron_name: str, shape: Shape, first_layer: int) -> Placement:
        """Places a parameter that has this `shape` on the rank, in a stage that begins with `first_layer`."""
        matched = self._match(megatron_name, first_layer)
        blocks = self._matrix_blocks(matched, megatron_name, shape)
        form = matched.rule.form
        extra_axis = None
        if form is StoredForm.CONVOLUTION:
            extra_axis = ExtraAxis(position=1, size=1, offset=0)
        elif form is not StoredForm.PLAIN:
            extra_axis = ExtraAxis(position=0, size=self._num_experts, offset=matched.expert or 0)
        is_transposed = form is StoredForm.STACKED_TRANSPOSED
        blocks = [replace(block, is_transposed=is_transposed, extra_axis=extra_axis) for block in blocks]
        return Placement(matched.rule.split, blocks)

    def _match(self, megatron_name: str, first_layer: int) -> _MatchedRule:
        """Finds the parameter's rule, and fills in the layer and the expert that its name holds."""
        first_expert = self._coordinates.expert_rank * self._num_experts // self._coordinates.expert_size
        head = f"{self._prefix}.embed_tokens" if self._is_tied else "lm_head"
        candidates = []
        for rule in self._description.rules:
            if match := re.fullmatch(rule.megatron_name, megatron_name):
                indices = {group: int(digits) for group, digits in match.groupdict().items() if digits}
                layer = first_layer + indices.get("layer", 0) // 2  # Megatron counts attention and MLP apart.
                local_expert = indices.get("expert", indices.get("grouped"))
                expert = None if local_expert is None else first_expert + local_expert
                names = [
                    name.format(model=self._prefix, layer=layer, expert=expert, head=head) for name in rule.hf_names
                ]
                candidates.append(_MatchedRule(rule, names, expert))
        if not candidates:
            model_type = self._description.config.model_type
            raise LookupError(f"no weight rule of {model_type} matches the parameter {megatron_name}")
        return next((matched for matched in candidates if matched.hf_names[0] in self._files), candidates[0])

    def _matrix_blocks(self, matched: _MatchedRule, megatron_name: str, shape: Shape) -> list[RowBlock]:
        rule, hf_names, expert = matched
        tp_rank = self._coordinates.tp_rank if expert is None else self._coordinates.expert_tp_rank
        tp_size = self._coordinates.tp_size if expert is None else self._coordinates.expert_tp_size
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
                vocab_size = self._description.config.vocab_size
                first_token = tp_rank * height
                rows = range(min(height, vocab_size - first_token))
                # A tied output layer is the last stage's copy of the first stage's embedding.
                is_replica = self._is_tied and megatron_name.startswith("output_layer")
                global_shape = (vocab_size, *row_shape)
                return [RowBlock(hf_names[0], global_shape, (first_token, *row_origin), rows, width, is_replica)]
            case TensorSplit.ROWS:
                run_height = height // len(hf_names)
                runs = [
                    RowRun(name, run_height, start=hf_names[:index].count(name) * run_height * tp_size)
                    for index, name in enumerate(hf_names)
                ]
            case TensorSplit.HEADS:
                runs = [replace(run, hf_name=name) for run, name in zip(rule.runs, hf_names, strict=True)]
        return _fused_blocks(runs, shape, tp_rank, tp_size)


def _fused_blocks(runs: Sequence[RowRun], shape: Shape, tp_rank: int, tp_size: int) -> list[RowBlock]:
    """The blocks of a fused parameter, which is a stack of groups that each have one of every run."""
    row_shape = shape[1:]
    groups_per_rank = shape[0] // sum(run.height for run in runs)
    weight_heights = Counter[str]()
    for run in runs:
        weight_heights[run.hf_name] += run.height * groups_per_rank * tp_size
    blocks = []
    row = 0
    for group in range(tp_rank * groups_per_rank, (tp_rank + 1) * groups_per_rank):
        for run in runs:
            global_shape = (weight_heights[run.hf_name], *row_shape)
            offsets = (run.start + group * (run.stride or run.height), *(0 for _ in row_shape))
            rows = range(row, row + run.height)
            blocks.append(RowBlock(run.hf_name, global_shape, offsets, rows, math.prod(row_shape)))
            row += run.height
    return blocks
