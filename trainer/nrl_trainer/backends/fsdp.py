"""FSDP2: float32 weights and Adam state, sharded over all ranks. Under LoRA, those are the adapters'."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from nrl_trainer.backends import adam
from nrl_trainer.backends.adapters import Adapters, held
from nrl_trainer.backends.packed_model import PackedModel
from nrl_trainer.backends.protocol import BackendConfig, Memory, Part, Term
from nrl_trainer.backends.tokens import Tokens
from nrl_trainer.devices import COLLECTIVE_TIMEOUT, DTYPES, device
from nrl_trainer.samples import Sample
from nrl_trainer.weights.pieces import Piece
from nrl_trainer.weights.stored import stored_weights, tensors_of


class FsdpBackend:
    def __init__(self, config: BackendConfig) -> None:
        self._config = config
        self._device = device(config.gpu)
        self._model = PackedModel(config.model_path, critic=config.is_critic, shares_prompts=config.shares_prompts)
        lm, training = self._model.lm, config.training
        self._stored = stored_weights(lm)
        self.adapters = Adapters(lm, self._stored, config.lora, training.seed) if config.lora else None
        self._context = config.training.parallelism.context
        self._sharing = dist.new_subgroups(self._context, timeout=COLLECTIVE_TIMEOUT)[0] if self._context > 1 else None
        self.share = dist.get_rank() // self._context
        self.speaks = dist.get_rank() % self._context == 0

        if training.recompute_activations:
            for block in [*self._model.blocks(), *self._model.vision_blocks()]:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        mesh = init_device_mesh(self._device.type, (dist.get_world_size(),))
        dtype = DTYPES[config.precision]
        # A lone rank saves time by keeping what it has gathered, but that would be the frozen weights twice over.
        reshard = None if mesh.size() > 1 or self.adapters else False
        summed_in = torch.float32 if mesh.size() > 1 else dtype  # Alone, it has nothing to add, and widens afterwards.
        # Widened a block at a time, so that no rank holds the whole model in float32.
        for module in [*self._model.blocks(), self._model]:
            for parameter in module.parameters():
                if not isinstance(parameter, DTensor):
                    parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
            # Among the inputs of the whole model are the temperatures, which must not be rounded.
            precision = MixedPrecisionPolicy(dtype, summed_in, cast_forward_inputs=module is not self._model)
            fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=reshard)
        # The vision tower is gathered with the embeddings. A rank that had no image for it contributes zeros.
        cast(FSDPModule, self._model).set_reduce_scatter_unused_params(True, recurse=False)
        learned = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(learned, lr=training.learning_rate, weight_decay=0.0, fused=True)
        self.optimizers: list[Optimizer] = [self._optimizer]

    def run(self, packs: Sequence[Sequence[Sample]], term: Term, *, backward: bool, entropy: bool = False) -> None:
        for at, pack in enumerate(packs):
            whole = Tokens.of(pack, self._device, total=self._context, share=self._config.shares_prompts)
            with torch.set_grad_enabled(backward):
                loss = term(at, self._model(whole, [sample.images for sample in pack], self._sharing, entropy))
            if backward:
                (loss * dist.get_world_size()).backward()  # FSDP averages over ranks, where we need their sum.
        for module in self._model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # Without a backward pass, some would keep what they have gathered.

    def step(self, learning_rate: float) -> float:
        adam.set_rate(self.optimizers, learning_rate)
        gradients = [parameter.grad for parameter in self._model.parameters() if parameter.grad is not None]
        norm: float = cast(DTensor, torch.nn.utils.get_total_norm(gradients)).full_tensor().item()
        adam.clip(self.optimizers, norm, self._config.training.max_grad_norm)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    def pieces(self, part: Part = "weight") -> list[Piece]:
        tensors, found = tensors_of(self._model.lm), []
        for stored in self.adapters.stored if self.adapters else self._stored:
            shard = adam.part_of(self._optimizer, tensors[stored.source], part)
            if shard is not None and (piece := held(stored, tensors[stored.source], shard)):
                found.append(piece)
        return found

    def adopt_weights(self) -> None:
        """Each pass gathers them afresh."""

    def memory(self) -> Memory:
        return Memory([adam.local(each) for each in self._model.parameters()], adam.moments(self.optimizers), [])
