"""Megatron-Core: a HybridModel under its pipeline schedules, with the distributed optimizer."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn
from torch.optim import Optimizer

from nrl_api.errors import UserError
from nrl_api.spec.parallelism import Parallelism
from nrl_trainer.backends import optimizer_state, whole_logits
from nrl_trainer.backends.fused_logprobs import logprobs_and_entropies
from nrl_trainer.backends.megatron import layer_specs, layers, lora, mapping, model, routing, transformer_config
from nrl_trainer.backends.megatron.frozen_weights import IdleTower, frozen_shards
from nrl_trainer.backends.megatron.prefix_sharing import PrefixSharingPolicy
from nrl_trainer.backends.outputs import critic_values, gather_over_cp, shards_to_load
from nrl_trainer.backends.packed_batch import LossTargets, PackedBatch
from nrl_trainer.backends.protocol import (
    BackendConfig,
    BackendTensors,
    LossFn,
    Packing,
    PackingChoice,
    PassAborted,
    ProceedFn,
    TensorKind,
    always_proceed,
)
from nrl_trainer.backends.router_replay import RouterReplay
from nrl_trainer.devices import COLLECTIVE_TIMEOUT, DTYPES, device, upload
from nrl_trainer.hub import weight_files
from nrl_trainer.models.megatron import registry
from nrl_trainer.models.pretrained import build_meta_model
from nrl_trainer.samples import Sample
from nrl_trainer.weights.shards import Shard, load_shards

_MicroBatchWithLoss = tuple[Sequence[Sample], Callable[[Tensor], Tensor]]
_MegatronLossFn = Callable[[Tensor], tuple[Tensor, Tensor, None]]  # Returns the loss, a count of tokens, and no report.


class MegatronBackend:
    """A `Backend` with tensor, pipeline, context and expert parallelism."""

    def __init__(self, config: BackendConfig) -> None:
        self._config = config
        self._layout = config.training.parallelism
        self._device = device(config.gpu)
        self._hf_config = config.read_hf_config()
        self._description = registry.describe(self._hf_config)
        if not (config.is_critic and config.critic_path):  # A policy's critic joins its groups.
            _init_process_groups(self._layout)
        self.dp_rank: int = parallel_state.get_data_parallel_rank()
        self.is_output_rank: bool = (
            parallel_state.is_pipeline_last_stage()
            and parallel_state.get_tensor_model_parallel_rank() == 0
            and parallel_state.get_context_parallel_rank() == 0
        )

        self.packing_choice = PackingChoice(config.packing)
        if config.shares_prompts and self._description.has_delta_nets:
            self.packing_choice = PackingChoice(Packing.PACKED, "it has recurrent layers")
        self._prefix_sharing = PrefixSharingPolicy(
            self._hf_config,
            replace(config, packing=self.packing_choice.packing),
            has_fused_attention=layer_specs.has_fused_attention(self._description, config),
        )
        with weight_files.opened(Path(config.model_path)) as files:
            self._build_model(files)
            self.router_replay = RouterReplay()
            if config.replays_routes:
                routing.connect_routers(self._model, self.router_replay)
            self._ddp_stages, self._optimizer = _distribute(self._model, config)
            # Megatron chains one distributed optimizer for the dense parameters and one for the experts'.
            self._distributed_optimizers = [
                optimizer for optimizer in self._optimizer.chained_optimizers if not optimizer.is_stub_optimizer
            ]
            self.optimizers: list[Optimizer] = [distributed.optimizer for distributed in self._distributed_optimizers]
            optimizer_state.configure(self.optimizers, config.training)
            base_shards = self.adapters.frozen_shards() if self.adapters else self.shards()
            load_shards(files, shards_to_load(base_shards, files))
        if self.adapters:
            self.adapters.initialize(self.shards(), config.training.seed)
        self.sync_model_params()

    def _build_model(self, files: weight_files.WeightFileReader) -> None:
        """Builds this rank's stages with any adapters, and places their tensors within the weights of the files."""
        config = self._config
        is_tied = config.is_critic or self._hf_config.tie_word_embeddings  # A critic has no use for an output layer.
        weight_mapping = mapping.WeightMapping(self._description, _coordinates(self._layout), files, is_tied=is_tied)
        if is_tied and not config.is_critic:
            files.require_tied_head(weight_mapping.embedding_name)  # Preflight may have seen only the files' headers.
        stages = model.build(self._description, config, is_tied=is_tied)
        self._model = nn.ModuleList(stage.module for stage in stages)
        self._placements = {
            tensor: weight_mapping.place(name, tuple(tensor.shape), stage.first_layer)
            for stage in stages
            for name, tensor in stage.stored_tensors().items()
        }
        self._tower = IdleTower(files, self._description.tower_prefix, self._device, with_moments=not config.lora)
        self.adapters: lora.MegatronAdapters | None = None
        if config.lora:
            meta_model = build_meta_model(self._hf_config)
            adapted = lora.add_adapters(stages, self._placements, weight_mapping, meta_model, config.lora)
            for adapter in adapted:
                self._placements |= adapter.placements()
            self.adapters = lora.MegatronAdapters(adapted, self._placements, self._tower.shards(), self._main_ranges)

    def run_pass(
        self,
        micro_batches: Sequence[Sequence[Sample]],
        loss_fn: LossFn,
        *,
        backward: bool,
        entropy_grad: bool = False,
        proceed: ProceedFn = always_proceed,
    ) -> None:
        if any(sample.images for micro_batch in micro_batches for sample in micro_batch):
            raise UserError("spec.training.backend: a sample has images, and megatron trains only on text; use fsdp")
        aborted = False
        num_fillers = _scheduled_count(len(micro_batches), self._layout) - len(micro_batches)

        def with_losses() -> Iterator[_MicroBatchWithLoss]:
            nonlocal aborted
            for index, micro_batch in enumerate(micro_batches):
                aborted = aborted or not proceed()
                if aborted:
                    # A pipeline's schedule cannot be cut short, so it runs to its end on empty micro-batches.
                    yield [], Tensor.sum
                else:
                    yield micro_batch, partial(loss_fn, index)
            for _ in range(num_fillers):
                yield [], Tensor.sum

        if backward:
            for stage in self._ddp_stages:
                stage.zero_grad_buffer()
            self._optimizer.zero_grad()
        with torch.set_grad_enabled(backward):
            get_forward_backward_func()(
                forward_step_func=partial(self._forward_step, entropy_grad),
                data_iterator=list(tee(with_losses(), len(self._ddp_stages))),
                model=self._ddp_stages,
                num_microbatches=len(micro_batches) + num_fillers,
                seq_length=1,  # Not used: the stages tell each other every micro-batch's length.
                micro_batch_size=1,
                forward_only=not backward,
            )
        if aborted:
            raise PassAborted  # The next pass zeroes the gradient.
        if backward:
            self._optimizer.prepare_grads()

    def optimizer_step(self, lr: float) -> float:
        optimizer_state.set_lr(self.optimizers, lr)
        grad_norm = float(self._optimizer.get_grad_norm())
        if math.isfinite(grad_norm):  # Otherwise the next pass zeroes the gradient.
            optimizer_state.clip_gradients(self.optimizers, grad_norm, self._config.training.max_grad_norm)
            self._optimizer.step_with_ready_grads()
        return grad_norm

    def shards(self, kind: TensorKind = "weight") -> list[Shard]:
        """Returns views of the optimizer's float32 main parameters. The model's own are only copies of those."""
        shards = [
            shard
            for parameter, flat, start in self._main_ranges(kind)
            for block in self._placements[parameter].blocks
            for shard in block.shards(flat, start)
        ]
        if self.adapters:
            return shards
        if kind == "weight":
            shards += frozen_shards(self._placements)
        return shards + self._tower.shards(kind)

    def _main_ranges(self, kind: TensorKind = "weight") -> Iterator[tuple[Tensor, Tensor, int]]:
        """Yields each parameter of which this rank's optimizer has a range, that flat range, and where it starts."""
        for distributed in self._distributed_optimizers:
            optimizer = distributed.optimizer
            for parameter, (group, index) in distributed.model_param_group_index_map.items():
                main_parameter = optimizer.param_groups[group]["params"][index]
                flat = optimizer_state.local_tensor(optimizer, main_parameter, kind)
                if flat is not None:
                    yield parameter, flat, distributed._get_model_param_range_map(parameter)["param"].start

    def sync_model_params(self) -> None:
        self._optimizer.quantize_and_sync_model_params_from_main_params()

    def memory(self) -> BackendTensors:
        buffers = [buffer for stage in self._ddp_stages for buffer in (*stage.buffers, *stage.expert_parallel_buffers)]
        scratch = [buffer.grad_data for buffer in buffers]
        # In float32 the optimizer's weights lie within the model's. Otherwise the model's are only a rounded copy.
        if self._config.precision != "float32":
            scratch += [buffer.param_data for buffer in buffers]
        frozen = [tensor for tensor in self._placements if not tensor.requires_grad]
        return BackendTensors(
            weights=optimizer_state.parameters(self.optimizers) + frozen + self._tower.tensors("weight"),
            moments=optimizer_state.moments(self.optimizers) + self._tower.tensors(*optimizer_state.MOMENTS),
            scratch=scratch,
        )

    def _forward_step(
        self, entropy_grad: bool, data_iterator: Iterator[_MicroBatchWithLoss], module: Any
    ) -> tuple[Tensor, _MegatronLossFn]:
        """Runs this pipeline stage on the next micro-batch. Megatron calls the returned function on the last stage."""
        micro_batch, loss_fn = next(data_iterator)
        cp_size = self._layout.context
        share_prompts = self._prefix_sharing.should_share(micro_batch)
        segment_multiple = 2 * cp_size if cp_size > 1 else 1  # For the zigzag.
        packed = PackedBatch.of(
            micro_batch,
            segment_multiple=segment_multiple,
            total_multiple=segment_multiple * self._layout.tensor,  # For sequence parallelism.
            share_prompts=share_prompts,
        )
        local = packed.zigzag(parallel_state.get_context_parallel_rank(), cp_size)
        targets = local.loss_targets(self._device)
        if self._config.is_critic:
            head = partial(self._value_head, targets)
        elif whole_logits.are_needed(micro_batch):
            head = partial(self._whole_logits_head, micro_batch, targets, entropy_grad)
        else:
            head = partial(self._logprob_head, targets, entropy_grad)
        inputs = upload(local.inputs[None], self._device)
        packing = layers.PackingParams(packed, share_prompts, self._device)
        packing.routes = None if local.routes is None else upload(local.routes, self._device)
        output = module(inputs, None, None, packed_seq_params=packing, output_processor=head)

        cp_group = parallel_state.get_context_parallel_group() if cp_size > 1 else None
        num_tokens = torch.tensor(len(targets.rows), dtype=torch.int32)

        def megatron_loss_fn(local_outputs: Tensor) -> tuple[Tensor, Tensor, None]:
            return loss_fn(gather_over_cp(local_outputs, targets, cp_group)), num_tokens, None

        return output, megatron_loss_fn

    def _value_head(self, targets: LossTargets, hidden_states: Tensor, **_: object) -> Tensor:
        """Returns the critic's values. Each tensor-parallel rank has the whole head, and so the whole gradient."""
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden_states, tensor_parallel_output_grad=False)
        return critic_values(hidden[:, 0], targets, _gathered_weight(self._model[-1].score))

    def _logprob_head(
        self,
        targets: LossTargets,
        entropy_grad: bool,
        hidden_states: Tensor,  # [token, 1, width]
        output_layer: Any,
        output_weight: Tensor | None,  # The embedding's, if it is tied.
        **_: object,
    ) -> Tensor:
        """Returns log-probs and entropies. A rank has the logits of its shard of the vocabulary, less the padding."""
        layer_weight = _gathered_weight(output_layer)
        weight = layer_weight if output_weight is None else output_weight
        vocab_size = self._description.config.vocab_size
        first_token = parallel_state.get_tensor_model_parallel_rank() * len(weight)
        if first_token + len(weight) > vocab_size:
            weight = weight[: max(0, vocab_size - first_token)]
        tp_group = parallel_state.get_tensor_model_parallel_group() if self._layout.tensor > 1 else None
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden_states)[:, 0].index_select(0, targets.rows)
        local_targets = targets.tokens - first_token
        return logprobs_and_entropies(hidden, weight, local_targets, 1 / targets.temperatures, entropy_grad, tp_group)

    def _whole_logits_head(
        self,
        micro_batch: Sequence[Sample],
        targets: LossTargets,
        entropy_grad: bool,
        hidden_states: Tensor,
        output_layer: Any,
        output_weight: Tensor | None,
        **_: object,
    ) -> Tensor:
        """Returns the outputs of `whole_logits`, for which the tensor-parallel ranks gather each slice's logits."""
        layer_weight = _gathered_weight(output_layer)
        weight = layer_weight if output_weight is None else output_weight
        vocab_size = self._description.config.vocab_size

        def head(rows: Tensor) -> Tensor:
            logits: Tensor = tensor_parallel.gather_from_tensor_model_parallel_region(rows @ weight.T)
            return logits[:, :vocab_size]

        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden_states)[:, 0].index_select(0, targets.rows)
        return whole_logits.outputs(head, hidden, micro_batch, targets, vocab_size, entropy_grad)


def _scheduled_count(num_micro_batches: int, layout: Parallelism) -> int:
    """The micro-batches that the pipeline's schedule runs. Those beyond the given ones are empty.

    The interleaved schedule takes them in groups of one for each pipeline rank. With a single group, its ranks would
    wait for each other forever, as they tell each other the lengths.
    """
    if layout.virtual_stages == 1:
        return num_micro_batches
    return max(2, math.ceil(num_micro_batches / layout.pipeline)) * layout.pipeline


def _coordinates(layout: Parallelism) -> mapping.RankCoordinates:
    return mapping.RankCoordinates(
        tp_rank=parallel_state.get_tensor_model_parallel_rank(),
        tp_size=layout.tensor,
        expert_tp_rank=parallel_state.get_expert_tensor_parallel_rank(),
        expert_tp_size=transformer_config.expert_tp_size(layout),
        expert_rank=parallel_state.get_expert_model_parallel_rank(),
        expert_size=layout.expert,
    )


def _init_process_groups(layout: Parallelism) -> None:
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        virtual_pipeline_model_parallel_size=transformer_config.virtual_size(layout),
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=transformer_config.expert_tp_size(layout),
        distributed_timeout_minutes=int(COLLECTIVE_TIMEOUT.total_seconds()) // 60,
        create_gloo_process_groups=False,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # Nothing is random, but its layers ask for a generator.


def _distribute(stages: Any, config: BackendConfig) -> tuple[list[Any], Any]:
    """Returns each stage within Megatron's `DistributedDataParallel`, and their distributed optimizer."""
    megatron_config = stages[0].config
    # The count of tokens is left out, or Megatron would divide by it. Our losses are divided already.
    megatron_config.finalize_model_grads_func = lambda chunks, _, **options: finalize_model_grads(chunks, **options)
    # Overlapping waits for each parameter to be used, and a critic's last stage has an output layer that it never uses.
    has_unused_parameter = config.is_critic and config.training.parallelism.pipeline > 1
    overlap = not has_unused_parameter and parallel_state.get_data_parallel_world_size(with_context_parallel=True) > 1
    ddp_config = DistributedDataParallelConfig(
        use_distributed_optimizer=True,
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=overlap,
        overlap_param_gather=overlap,
    )
    ddp_stages = [DistributedDataParallel(megatron_config, ddp_config, stage) for stage in stages]
    no_syncs = [stage.no_sync for stage in ddp_stages]  # Or each micro-batch would be reduced.
    megatron_config.no_sync_func = no_syncs if len(no_syncs) > 1 else no_syncs[0]
    optimizer_config = OptimizerConfig(
        lr=config.training.learning_rate,
        weight_decay=0.0,
        use_distributed_optimizer=True,
        overlap_param_gather=overlap,
        bf16=config.precision == "bfloat16",
        params_dtype=DTYPES[config.precision],
    )
    return ddp_stages, get_megatron_optimizer(optimizer_config, ddp_stages, use_gloo_process_groups=False)


def _gathered_weight(layer: Any) -> Tensor:
    """Returns a head's weight, once any overlapped all-gather of it has ended.

    We use the weight without calling the head, so we must call the hook that waits for it.
    """
    for hook in layer._forward_pre_hooks.values():
        hook(layer, ())
    weight: Tensor = layer.weight
    return weight
