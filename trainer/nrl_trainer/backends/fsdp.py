"""FSDP2: float32 weights and Adam state, sharded over all ranks."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from nrl_trainer.algorithms import grpo
from nrl_trainer.backends.packed_model import PackedModel
from nrl_trainer.backends.protocol import BackendConfig, Update
from nrl_trainer.devices import DTYPES, device
from nrl_trainer.samples import Reply, Sample

# What a rank runs when it has no sample for a pass. Its advantage of zero adds no gradient.
_FILLER = Sample(prompt=[0], reply=Reply(tokens=[0], logprobs=[0.0], cut_off=False, weight_version=0), advantage=0.0)


class FsdpBackend:
    def __init__(self, config: BackendConfig) -> None:
        self._config = config
        self._device = device(config.gpu)
        self._dtype = DTYPES[config.precision]
        self.model = PackedModel(config.model_path, config.temperature)
        mesh = init_device_mesh(self._device.type, (dist.get_world_size(),))
        precision = MixedPrecisionPolicy(param_dtype=self._dtype, reduce_dtype=torch.float32)
        # Widened a block at a time, so that no rank holds the whole model in float32.
        for module in [*self.model.blocks(), self.model]:
            for parameter in module.parameters():
                if not isinstance(parameter, DTensor):
                    parameter.data = parameter.data.float()
            fully_shard(
                module, mesh=mesh, mp_policy=precision, reshard_after_forward=None if mesh.size() > 1 else False
            )
        self._optimizer = torch.optim.AdamW(
            self.model.parameters(), lr=config.training.learning_rate, weight_decay=0.0, fused=True
        )
        self._buckets = self._plan_buckets()

    def learn(self, packs: Sequence[Sequence[Sample]], reply_tokens: int) -> Update:
        loss, gap = self.backward(packs, reply_tokens)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._config.training.max_grad_norm)
        grad_norm = cast(DTensor, norm).full_tensor().item()
        if not math.isfinite(grad_norm):
            raise FloatingPointError(f"the gradient's norm is {grad_norm}; the weights were not updated")
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._release_memory()
        return Update(loss=loss, grad_norm=grad_norm, logprob_gap=gap)

    def backward(self, packs: Sequence[Sequence[Sample]], reply_tokens: int) -> tuple[float, float]:
        """Leaves the gradient in the parameters, and returns the loss and the log-prob gap."""
        totals = torch.zeros(3, device=self._device)
        for pack in packs:
            samples = pack or [_FILLER]
            logprobs = self.model(samples)
            advantages = self._tensor([sample.advantage for sample in samples for _ in sample.reply.tokens])
            loss = grpo.token_losses(logprobs, advantages).sum() / reply_tokens
            (loss * dist.get_world_size()).backward()  # FSDP averages over ranks, where we need their sum.
            if pack:
                sampled = self._tensor([logprob for sample in pack for logprob in sample.reply.logprobs])
                totals += torch.stack([loss, (logprobs - sampled).abs().sum(), self._tensor(len(sampled))]).detach()
        dist.all_reduce(totals)
        return totals[0].item(), (totals[1] / totals[2]).item()

    def bucket_count(self) -> int:
        return len(self._buckets)

    def bucket(self, index: int, checkpoint_names: bool) -> bytes:
        weights = self._gather(index, checkpoint_names)
        return safetensors.torch.save(weights) if weights else b""

    def export(self, folder: Path) -> None:
        count = self.bucket_count()
        places: dict[str, str] = {}
        for index in range(count):
            file = "model.safetensors" if count == 1 else f"model-{index + 1:05}-of-{count:05}.safetensors"
            if weights := self._gather(index, checkpoint_names=True):
                (folder / file).write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
                places |= dict.fromkeys(weights, file)
        if places and count > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))

    @torch.no_grad()
    def _gather(self, index: int, checkpoint_names: bool) -> dict[str, Tensor]:
        weights = {name: _whole(weight.to(self._dtype)) for name, weight in self._buckets[index].items()}
        if dist.get_rank():
            return {}
        if checkpoint_names:
            weights = revert_weight_conversion(self.model.lm, weights)
        return {name: weight.cpu().contiguous() for name, weight in weights.items()}

    def save(self, folder: Path) -> None:
        save(self._state(), checkpoint_id=folder)

    def load(self, folder: Path) -> None:
        state = self._state()
        load(state, checkpoint_id=folder)
        set_state_dict(
            self.model, self._optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        for group in self._optimizer.param_groups:
            group["lr"] = self._config.training.learning_rate  # The user may have changed it while the run was stopped.

    def _state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self._optimizer)
        return {"model": model, "optimizer": optimizer}

    def _plan_buckets(self) -> list[dict[str, Tensor]]:
        """Tied weights come once. A module's weights stay together, since the files may fuse or split them."""
        lm = self.model.lm
        stored = lm.state_dict().keys()
        buckets: list[dict[str, Tensor]] = []
        room, last_owner = 0, None
        for name, weight in [*lm.named_parameters(), *(item for item in lm.named_buffers() if item[0] in stored)]:
            size, owner = weight.numel() * self._dtype.itemsize, name.rpartition(".")[0]
            if size > room and owner != last_owner:
                buckets.append({})
                room = self._config.bucket_bytes
            buckets[-1][name] = weight
            room, last_owner = room - size, owner
        return buckets

    def _tensor(self, values: list[float] | float) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._device)

    def _release_memory(self) -> None:
        """An engine may share this GPU."""
        if self._config.gpu:
            torch.cuda.empty_cache()


def _whole(weight: Tensor) -> Tensor:
    return weight.full_tensor() if isinstance(weight, DTensor) else weight
