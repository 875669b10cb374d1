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

from nrl_trainer import cpu_linear
from nrl_trainer.backends import compiling, optimizer_state
from nrl_trainer.backends.fsdp import meta_model
from nrl_trainer.backends.fsdp.lora import LoraAdapters
from nrl_trainer.backends.fsdp.packed_model import PackedModel
from nrl_trainer.backends.fsdp.path_choice import choose_path
from nrl_trainer.backends.fsdp.row_shards import local_shard
from nrl_trainer.backends.outputs import shards_to_load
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
from nrl_trainer.devices import COLLECTIVE_TIMEOUT, DTYPES, device
from nrl_trainer.hub import weight_files
from nrl_trainer.models.hf_mapping import stored_weights, tensors_of
from nrl_trainer.samples import Sample
from nrl_trainer.weights.shards import Shard


class FsdpBackend:
    """A `Backend` with data parallelism and Ulysses context parallelism. It alone trains on images."""

    def __init__(self, config: BackendConfig) -> None:
        self._config = config
        self._plan = config.plan
        self._device = device(config.gpu)
        training = config.training
        self._cp_size = training.parallelism.context
        self._cp_group = None
        if self._cp_size > 1:
            self._cp_group, _ = dist.new_subgroups(self._cp_size, timeout=COLLECTIVE_TIMEOUT)
        self.dp_rank = dist.get_rank() // self._cp_size
        self.is_output_rank = dist.get_rank() % self._cp_size == 0

        with weight_files.opened(Path(config.model_path)) as files:
            self._model = PackedModel(config, files)
            self._stored_weights = stored_weights(self._model.lm)
            self.adapters = LoraAdapters(self._model.lm, self._stored_weights, config.lora) if config.lora else None
            if not config.gpu and config.precision == "float32":
                cpu_linear.use_in(self._model)
            self._apply_fsdp()
            self._load_weights(files)
        self.router_replay = self._model.router_replay
        self._root = cast(FSDPModule, self._model)
        register_fsdp_forward_method(self._model, "with_gathered_weights")
        with torch.compiler.set_stance("force_eager"):  # Or kernels would be tuned for the trials' few tokens.
            self._path, reason = self._model.with_gathered_weights(partial(choose_path, self._model, config))
        self.packing_choice = PackingChoice(self._path.packing, reason)
        self._reshard()

        if config.gpu and self._path.packing is not Packing.NONE:  # A model's own layers need not be fit to compile.
            for block in self._model.blocks():
                compiling.compile_layer(block)
        if training.recompute_activations:
            for block in [*self._model.blocks(), *self._model.vision_blocks()]:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        trainable = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(trainable, lr=training.learning_rate, weight_decay=0.0, fused=True)
        self.optimizers: list[Optimizer] = [self._optimizer]
        optimizer_state.configure(self.optimizers, training)

    def _apply_fsdp(self) -> None:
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
        # A rank contributes zeros for what it has not used, such as a vision tower or an expert that got no token.
        # The GPU bundle runs on PyTorch 2.11, which cannot, and trains no model that needs it.
        if self._model.vision_inputs or hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            cast(FSDPModule, self._model).set_reduce_scatter_unused_params(True, recurse=True)

    def _mesh(self) -> DeviceMesh:
        """The mesh to shard over. Neighbouring ranks, which share a node, shard one replica of the model."""
        ranks = dist.get_world_size()
        replicas = self._plan.replicas
        if replicas == 1:
            return init_device_mesh(self._device.type, (ranks,))
        shape = (replicas, ranks // replicas)
        return init_device_mesh(self._device.type, shape, mesh_dim_names=("replicate", "shard"))

    @torch.no_grad()
    def _load_weights(self, files: weight_files.WeightFileReader) -> None:
        """Gives the shards their memory, and reads them from the files."""
        for parameter in self._model.parameters():  # Swapped in place, so that tied weights stay tied.
            shard = torch.zeros_like(parameter, device=self._device)
            torch.utils.swap_tensors(parameter, nn.Parameter(shard, parameter.requires_grad))
        self._model.to(self._device)  # Moves nothing, and has FSDP take note of the new shards.
        shards = self.adapters.frozen_shards() if self.adapters else self.shards()
        meta_model.fill(self._model.lm, files, shards_to_load(shards, files))
        if self.adapters:
            self.adapters.initialize(self._config.training.seed)

    def run_pass(
        self,
        micro_batches: Sequence[Sequence[Sample]],
        loss_fn: LossFn,
        *,
        backward: bool,
        entropy_grad: bool = False,
        proceed: ProceedFn = always_proceed,
    ) -> None:
        try:
            for index, micro_batch in enumerate(micro_batches):
                if not proceed():
                    if backward and index > 0:
                        self._discard_gradient()
                    raise PassAborted
                with torch.set_grad_enabled(backward):
                    loss = loss_fn(index, self._forward(micro_batch, entropy_grad))
                if backward:
                    self._backward(loss, is_last=index == len(micro_batches) - 1)
        finally:
            self._reshard()

    def _forward(self, micro_batch: Sequence[Sample], entropy_grad: bool) -> torch.Tensor:
        outputs: torch.Tensor = self._model(micro_batch, self._path, self._cp_group, entropy_grad)
        return outputs

    def _backward(self, loss: torch.Tensor, *, is_last: bool) -> None:
        """Adds to the gradient. Until the last micro-batch, it skips each collective that the memory plan allows."""
        self._root.set_reshard_after_backward(is_last or not self._plan.keeps_gathered)
        self._root.set_requires_gradient_sync(is_last or not self._plan.keeps_gradient)
        self._root.set_requires_all_reduce(is_last)  # That one is between replicas, and to skip it takes no memory.
        (loss * dist.get_world_size()).backward()  # FSDP averages over ranks, where we need their sum.

    def _discard_gradient(self) -> None:
        # An empty last micro-batch has FSDP hand over the gradient that it has been holding back.
        self._backward(self._forward([], entropy_grad=False).sum(), is_last=True)
        self._optimizer.zero_grad()

    def _reshard(self) -> None:
        """Frees the gathered weights, which some modules would keep after a pass that did not go backward."""
        for module in self._model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def optimizer_step(self, lr: float) -> float:
        optimizer_state.set_lr(self.optimizers, lr)
        gradients = [parameter.grad for parameter in self._model.parameters() if parameter.grad is not None]
        grad_norm: float = cast(DTensor, torch.nn.utils.get_total_norm(gradients)).full_tensor().item()
        if math.isfinite(grad_norm):
            optimizer_state.clip_gradients(self.optimizers, grad_norm, self._config.training.max_grad_norm)
            self._optimizer.step()
        self._optimizer.zero_grad()
        return grad_norm

    def shards(self, kind: TensorKind = "weight") -> list[Shard]:
        parameters = tensors_of(self._model.lm)
        trained_weights = self.adapters.stored_weights if self.adapters else self._stored_weights
        shards = []
        for stored in trained_weights:
            parameter = parameters[stored.source]
            if kind == "weight":  # It is read during loading, before there is an optimizer.
                local_rows: torch.Tensor | None = optimizer_state.local(parameter)
            else:
                local_rows = optimizer_state.local_tensor(self._optimizer, parameter, kind)
            if local_rows is not None and (shard := local_shard(stored, parameter, local_rows)):
                shards.append(shard)
        return shards

    def sync_model_params(self) -> None:
        """Does nothing, since each pass gathers the weights afresh."""

    def memory(self) -> BackendTensors:
        return BackendTensors(
            weights=[optimizer_state.local(parameter) for parameter in self._model.parameters()],
            moments=optimizer_state.moments(self.optimizers),
            scratch=[],
        )
