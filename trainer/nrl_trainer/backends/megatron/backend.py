"""Megatron-Core: a HybridModel under its pipeline schedules, with the distributed optimizer."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor
from torch.optim import Optimizer
from transformers import AutoConfig

from nrl_api.spec.parallelism import Parallelism
from nrl_trainer.backends import optimizer_state
from nrl_trainer.backends.fused_logprobs import scores
from nrl_trainer.backends.megatron import layers, mapping, model
from nrl_trainer.backends.megatron.prefix_sharing import PrefixSharingPolicy
from nrl_trainer.backends.outputs import of_whole_pack, to_load, values
from nrl_trainer.backends.packed_batch import PackedBatch, Targets
from nrl_trainer.backends.protocol import (
    BackendConfig,
    BackendTensors,
    LossFn,
    PassAborted,
    ProceedFn,
    TensorKind,
    always,
)
from nrl_trainer.devices import COLLECTIVE_TIMEOUT, DTYPES, device, upload
from nrl_trainer.hub import weight_files
from nrl_trainer.samples import Sample
from nrl_trainer.weights.shards import Shard, load_shards

_MicroBatch = tuple[Sequence[Sample], Callable[[Tensor], Tensor]]  # With its term of the loss.


class MegatronBackend:
    def __init__(self, config: BackendConfig) -> None:
        self._config = config
        self._layout = config.training.parallelism
        self._device = device(config.gpu)
        self._source = AutoConfig.from_pretrained(config.model_path)
        if config.is_critic:  # It joins the policy's groups, and has no use for an output layer of its own.
            self._source.tie_word_embeddings = True
        else:
            _make_groups(self._layout)
        self.dp_rank: int = parallel_state.get_data_parallel_rank()
        self.is_output_rank: bool = parallel_state.is_pipeline_last_stage() and not (
            parallel_state.get_tensor_model_parallel_rank() or parallel_state.get_context_parallel_rank()
        )

        self._sharing = PrefixSharingPolicy(self._source, config, alternative=model.has_fused_attention(config))
        self._model = model.build(self._source, config)
        # Without the count of tokens, by which it would divide: our terms are divided already.
        self._model.config.finalize_model_grads_func = lambda chunks, _, **rest: finalize_model_grads(chunks, **rest)
        # Overlapping waits for each parameter's turn, and a critic's last stage has an output layer that it never uses.
        overlaps = not (config.is_critic and self._layout.pipeline > 1)
        overlaps = overlaps and parallel_state.get_data_parallel_world_size(with_context_parallel=True) > 1
        sharding = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=overlaps,
            overlap_param_gather=overlaps,
        )
        self._replicated = DistributedDataParallel(self._model.config, sharding, self._model)
        self._model.config.no_sync_func = self._replicated.no_sync  # Or each micro-batch would be reduced.
        settings = OptimizerConfig(
            lr=config.training.learning_rate,
            weight_decay=0.0,
            use_distributed_optimizer=True,
            overlap_param_gather=overlaps,
            bf16=config.precision == "bfloat16",
            params_dtype=DTYPES[config.precision],
        )
        self._optimizer = get_megatron_optimizer(settings, [self._replicated], use_gloo_process_groups=False)
        self._parts = [each for each in self._optimizer.chained_optimizers if not each.is_stub_optimizer]
        self.optimizers: list[Optimizer] = [each.optimizer for each in self._parts]
        self._blocks = {
            parameter: mapping.blocks(self._source, self._position(), name, tuple(parameter.shape))
            for name, parameter in self._model.named_parameters()
        }
        with weight_files.opened(Path(config.model_path)) as weights:
            if self._source.tie_word_embeddings and not config.is_critic:
                weights.require_tied_head()  # The head may have seen only the files' headers.
            load_shards(weights, to_load(self.shards(), weights))
        self.sync_model_params()

    def run_pass(
        self,
        packs: Sequence[Sequence[Sample]],
        term: LossFn,
        *,
        backward: bool,
        entropy: bool = False,
        proceed: ProceedFn = always,
    ) -> None:
        abandoned = False

        def micro_batches() -> Iterator[_MicroBatch]:
            """A pipeline's schedule cannot be cut short, so once given up it runs to its end on empty ones."""
            nonlocal abandoned
            for at, pack in enumerate(packs):
                abandoned = abandoned or not proceed()
                yield ([], Tensor.sum) if abandoned else (pack, partial(term, at))

        if backward:
            self._replicated.zero_grad_buffer()
            self._optimizer.zero_grad()
        with torch.set_grad_enabled(backward):
            get_forward_backward_func()(
                forward_step_func=partial(self._forward, entropy),
                data_iterator=micro_batches(),
                model=[self._replicated],
                num_microbatches=len(packs),
                seq_length=1,  # Not used: the stages tell each other every pack's length.
                micro_batch_size=1,
                forward_only=not backward,
            )
        if abandoned:
            raise PassAborted  # The next pass zeroes the gradient.
        if backward:
            self._optimizer.prepare_grads()

    def optimizer_step(self, learning_rate: float) -> float:
        optimizer_state.set_rate(self.optimizers, learning_rate)
        norm = float(self._optimizer.get_grad_norm())
        if math.isfinite(norm):  # Otherwise the next pass zeroes the gradient.
            optimizer_state.clip(self.optimizers, norm, self._config.training.max_grad_norm)
            self._optimizer.step_with_ready_grads()
        return norm

    def shards(self, part: TensorKind = "weight") -> list[Shard]:
        """Of the optimizer's float32 shards, from which the model's own parameters are only copies."""
        found: list[Shard] = []
        for each in self._parts:
            for parameter, (group, order) in each.model_param_group_index_map.items():
                shard = optimizer_state.part_of(
                    each.optimizer, each.optimizer.param_groups[group]["params"][order], part
                )
                start = each._get_model_param_range_map(parameter)["param"].start
                if shard is not None:
                    found += [piece for block in self._blocks[parameter] for piece in block.shards(shard, start)]
        return found

    def sync_model_params(self) -> None:
        self._optimizer.quantize_and_sync_model_params_from_main_params()

    def memory(self) -> BackendTensors:
        buffers = [*self._replicated.buffers, *self._replicated.expert_parallel_buffers]
        # In float32 the optimizer's weights lie within the model's. Otherwise the model's are only a rounded copy.
        copies = [] if self._config.precision == "float32" else [buffer.param_data for buffer in buffers]
        return BackendTensors(
            weights=optimizer_state.parameters(self.optimizers),
            moments=optimizer_state.moments(self.optimizers),
            scratch=[*(buffer.grad_data for buffer in buffers), *copies],
        )

    def _forward(
        self, entropy: bool, micro_batches: Iterator[_MicroBatch], module: Any
    ) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor, None]]]:
        each = 2 * self._layout.context if self._layout.context > 1 else 1
        pack, term = next(micro_batches)
        shares = self._sharing.pays(pack)
        whole = PackedBatch.of(pack, each, total=each * self._layout.tensor, share=shares)
        tokens = whole.zigzag(parallel_state.get_context_parallel_rank(), self._layout.context)
        targets = tokens.targets_on(self._device)
        head = partial(self._values, targets) if self._config.is_critic else partial(self._logprobs, targets, entropy)
        inputs = upload(tokens.inputs[None], self._device)
        packing = layers.Packing(whole, shares, self._device)
        output = module(inputs, None, None, packed_seq_params=packing, output_processor=head)
        sharing = parallel_state.get_context_parallel_group() if self._layout.context > 1 else None
        count = torch.tensor(len(targets.rows), dtype=torch.int32)
        return output, lambda own: (term(of_whole_pack(own, targets, sharing)), count, None)

    def _values(self, targets: Targets, hidden_states: Tensor, **_: object) -> Tensor:
        """Each rank has the whole head, and so the whole gradient."""
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden_states, tensor_parallel_output_grad=False)
        return values(hidden[:, 0], targets, _gathered_weight(self._model.score))

    def _logprobs(
        self,
        targets: Targets,
        entropy: bool,
        hidden_states: Tensor,
        output_layer: Any,
        output_weight: Tensor | None,
        **_: object,
    ) -> Tensor:
        """Each rank has the logits of its share of the vocabulary, less the padding."""
        own_weight = _gathered_weight(output_layer)
        weight = own_weight if output_weight is None else output_weight
        first_token = parallel_state.get_tensor_model_parallel_rank() * len(weight)
        if first_token + len(weight) > self._source.vocab_size:
            weight = weight[: max(0, self._source.vocab_size - first_token)]
        group = parallel_state.get_tensor_model_parallel_group() if self._layout.tensor > 1 else None
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden_states)[:, 0].index_select(0, targets.rows)
        return scores(hidden, weight, targets.tokens - first_token, 1 / targets.temperatures, entropy, group)

    def _position(self) -> mapping.RankCoordinates:
        depth = self._source.num_hidden_layers
        experts = getattr(self._source, "num_experts", 0)
        return mapping.RankCoordinates(
            tensor=(parallel_state.get_tensor_model_parallel_rank(), self._layout.tensor),
            expert_tensor=(parallel_state.get_expert_tensor_parallel_rank(), model.expert_tensor(self._layout)),
            first_layer=parallel_state.get_pipeline_model_parallel_rank() * depth // self._layout.pipeline,
            first_expert=parallel_state.get_expert_model_parallel_rank() * experts // self._layout.expert,
        )


def _make_groups(layout: Parallelism) -> None:
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=model.expert_tensor(layout),
        distributed_timeout_minutes=int(COLLECTIVE_TIMEOUT.total_seconds()) // 60,
        create_gloo_process_groups=False,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # Nothing is random, but its layers ask for a generator.


def _gathered_weight(layer: Any) -> Tensor:
    """We use a head's weight without calling the head, whose hook is what waits for an overlapped all-gather."""
    for hook in layer._forward_pre_hooks.values():
        hook(layer, ())
    weight: Tensor = layer.weight
    return weight
