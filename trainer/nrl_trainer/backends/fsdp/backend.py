"""FSDP2: float32 weights and Adam state, sharded over the ranks. Under LoRA, those are the adapters'."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from nrl_trainer.backends import compiling, optimizer_state
from nrl_trainer.backends.fsdp import meta_model
from nrl_trainer.backends.fsdp.lora import Adapters
from nrl_trainer.backends.fsdp.packed_model import PackedModel
from nrl_trainer.backends.fsdp.row_shards import held
from nrl_trainer.backends.outputs import to_load
from nrl_trainer.backends.packed_batch import PackedBatch
from nrl_trainer.backends.protocol import (
    BackendConfig,
    BackendTensors,
    LossFn,
    PassAborted,
    ProceedFn,
    TensorKind,
    always,
)
from nrl_trainer.devices import COLLECTIVE_TIMEOUT, DTYPES, device
from nrl_trainer.hub import weight_files
from nrl_trainer.models.hf_mapping import stored_weights, tensors_of
from nrl_trainer.samples import Sample
from nrl_trainer.weights.shards import Shard


class FsdpBackend:
    def __init__(self, config: BackendConfig) -> None:
        self._config = config
        self._plan = config.plan
        self._device = device(config.gpu)
        training = config.training
        self._context = training.parallelism.context
        self._sharing = dist.new_subgroups(self._context, timeout=COLLECTIVE_TIMEOUT)[0] if self._context > 1 else None
        self.dp_rank = dist.get_rank() // self._context
        self.is_output_rank = dist.get_rank() % self._context == 0

        with weight_files.opened(Path(config.model_path)) as weights:
            self._model = PackedModel(config, weights)
            self._stored = stored_weights(self._model.lm)
            self.adapters = Adapters(self._model.lm, self._stored, config.lora) if config.lora else None
            self._shard()
            self._load(weights)
        self._root = cast(FSDPModule, self._model)
        register_fsdp_forward_method(self._model, "require_faithful")
        with torch.compiler.set_stance("force_eager"):  # Or kernels would be tuned for its few tokens.
            self._model.require_faithful(config.shares_prompts)
        self._reshard()

        if config.gpu:
            for block in self._model.blocks():
                compiling.compile_layer(block)
        if training.recompute_activations:
            for block in [*self._model.blocks(), *self._model.vision_blocks()]:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        learned = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(learned, lr=training.learning_rate, weight_decay=0.0, fused=True)
        self.optimizers: list[Optimizer] = [self._optimizer]

    def _shard(self) -> None:
        dtype = DTYPES[self._config.precision]
        mesh = self._mesh()
        for parameter in self._model.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
        # A lone rank that reduces each micro-batch has nothing to add, and widens the gradient afterwards.
        reduce_dtype = torch.float32 if mesh.size() > 1 or self._plan.keeps_gradient else dtype
        for module in [*self._model.blocks(), self._model]:
            # Among the inputs of the whole model are the temperatures, which must not be rounded.
            precision = MixedPrecisionPolicy(dtype, reduce_dtype, cast_forward_inputs=module is not self._model)
            reshard = False if self._plan.keeps_gathered else None
            fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=reshard)
        if self._model.has_vision_tower:
            # The tower is gathered with the embeddings. A rank that had no image for it contributes zeros.
            cast(FSDPModule, self._model).set_reduce_scatter_unused_params(True, recurse=False)

    def _mesh(self) -> DeviceMesh:
        """Neighbouring ranks, which share a node, shard one replica of the model."""
        ranks = dist.get_world_size()
        replicas = self._plan.replicas
        if replicas == 1:
            return init_device_mesh(self._device.type, (ranks,))
        shape = (replicas, ranks // replicas)
        return init_device_mesh(self._device.type, shape, mesh_dim_names=("replicate", "shard"))

    @torch.no_grad()
    def _load(self, weights: weight_files.WeightFileReader) -> None:
        """Gives the shards their memory, and reads them from the files."""
        for parameter in self._model.parameters():  # Swapped in place, so that tied weights stay tied.
            shard = torch.zeros_like(parameter, device=self._device)
            torch.utils.swap_tensors(parameter, nn.Parameter(shard, parameter.requires_grad))
        self._model.to(self._device)  # Moves nothing, and has FSDP take note of the new shards.
        pieces = self.adapters.frozen() if self.adapters else self.shards()
        meta_model.fill(self._model.lm, weights, to_load(pieces, weights))
        if self.adapters:
            self.adapters.initialize(self._config.training.seed)

    def run_pass(
        self,
        packs: Sequence[Sequence[Sample]],
        term: LossFn,
        *,
        backward: bool,
        entropy: bool = False,
        proceed: ProceedFn = always,
    ) -> None:
        try:
            for at, pack in enumerate(packs):
                if not proceed():
                    self._abandon(has_gradient=backward and at > 0)
                with torch.set_grad_enabled(backward):
                    loss = term(at, self._forward(pack, entropy))
                if backward:
                    self._backward(loss, last=at == len(packs) - 1)
        finally:
            self._reshard()

    def _forward(self, pack: Sequence[Sample], entropy: bool) -> torch.Tensor:
        whole = PackedBatch.of(pack, total=self._context, share=self._config.shares_prompts)
        outputs: torch.Tensor = self._model(whole, [sample.images for sample in pack], self._sharing, entropy)
        return outputs

    def _backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """Until the last micro-batch, it skips each collective that the memory plan has made room for."""
        self._root.set_reshard_after_backward(last or not self._plan.keeps_gathered)
        self._root.set_requires_gradient_sync(last or not self._plan.keeps_gradient)
        self._root.set_requires_all_reduce(last)  # Between replicas, which takes no more memory.
        (loss * dist.get_world_size()).backward()  # FSDP averages over ranks, where we need their sum.

    def _abandon(self, *, has_gradient: bool) -> None:
        if has_gradient:
            # An empty last micro-batch has FSDP hand over the gradient that it has been holding back.
            self._backward(self._forward([], entropy=False).sum(), last=True)
            self._optimizer.zero_grad()
        raise PassAborted

    def _reshard(self) -> None:
        """Without a backward pass, some modules would keep what they have gathered."""
        for module in self._model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def optimizer_step(self, learning_rate: float) -> float:
        optimizer_state.set_rate(self.optimizers, learning_rate)
        gradients = [parameter.grad for parameter in self._model.parameters() if parameter.grad is not None]
        norm: float = cast(DTensor, torch.nn.utils.get_total_norm(gradients)).full_tensor().item()
        if math.isfinite(norm):
            optimizer_state.clip(self.optimizers, norm, self._config.training.max_grad_norm)
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    def shards(self, part: TensorKind = "weight") -> list[Shard]:
        tensors = tensors_of(self._model.lm)
        found = []
        for stored in self.adapters.stored if self.adapters else self._stored:
            whole = tensors[stored.source]
            shard = (
                optimizer_state.local(whole)
                if part == "weight"
                else optimizer_state.part_of(self._optimizer, whole, part)
            )
            if shard is not None and (piece := held(stored, whole, shard)):
                found.append(piece)
        return found

    def sync_model_params(self) -> None:
        """Each pass gathers them afresh."""

    def memory(self) -> BackendTensors:
        return BackendTensors(
            [optimizer_state.local(each) for each in self._model.parameters()],
            optimizer_state.moments(self.optimizers),
            [],
        )
