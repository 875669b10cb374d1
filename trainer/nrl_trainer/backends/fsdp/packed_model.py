"""A transformers model that computes the log-probs of a micro-batch, by one of several paths."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.utils.rnn import pad_sequence
from transformers import GradientCheckpointingLayer

from nrl_trainer.backends import whole_logits
from nrl_trainer.backends.attention_segments import AttentionSegments
from nrl_trainer.backends.fsdp import meta_model
from nrl_trainer.backends.fsdp.packed_layers import PackedLayers
from nrl_trainer.backends.fused_logprobs import logprobs_and_entropies
from nrl_trainer.backends.image_attention import ImageSpans
from nrl_trainer.backends.outputs import critic_values, gather_over_cp, logprobs_by_autograd
from nrl_trainer.backends.packed_batch import LossTargets, PackedBatch
from nrl_trainer.backends.protocol import BackendConfig, Packing
from nrl_trainer.backends.router_replay import NO_EXPERT, RouterReplay
from nrl_trainer.devices import DTYPES, device, upload
from nrl_trainer.hub.weight_files import WeightFileReader
from nrl_trainer.models import architecture, routers, vision
from nrl_trainer.models.vision_inputs import VisionInputs
from nrl_trainer.samples import Sample

Result = TypeVar("Result")


@dataclass(frozen=True)
class ForwardPath:
    """A way to run the model."""

    packing: Packing
    own_logits: bool = False  # Without packing, the model also makes the logits, those of a whole micro-batch at once.


class _NoHead(nn.Identity):
    """Takes the place of a critic's output layer."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.empty(0, dtype=dtype)  # Some models cast their hidden states to its type.


class PackedModel(nn.Module):
    """Wraps the transformers model `lm`. Its parameters are on `meta` until the backend has sharded and filled them."""

    def __init__(self, config: BackendConfig, files: WeightFileReader) -> None:
        super().__init__()
        self._is_critic = config.is_critic
        self._device = device(config.gpu)
        self._dtype = DTYPES[config.precision]
        hf_config = config.read_hf_config()
        # Stays in eval mode: with dropout, this would not be the policy that sampled.
        self.lm: Any = meta_model.build(hf_config, files, self._dtype, self._device).eval()
        self._text_config = self.lm.config.get_text_config()
        self.packed_layers = PackedLayers(self.lm)
        self.router_replay = RouterReplay()
        if config.replays_routes:
            routers.intercept(self.lm, self.router_replay.choose)
        processor = vision.processor_of(config.model_path)
        self.vision_inputs = VisionInputs(self.lm, processor) if processor else None
        if config.is_critic:
            width = self.lm.get_output_embeddings().in_features
            self.lm.set_output_embeddings(_NoHead(self._dtype))
            self.lm.score = nn.Linear(width, 1, bias=False, device="meta")

    def forward(
        self,
        samples: Sequence[Sample],
        path: ForwardPath,
        cp_group: ProcessGroup | None = None,
        entropy_grad: bool = False,
    ) -> Tensor:
        """Returns a row of outputs for each loss token, in order. Each rank in `cp_group` computes a slice of them."""
        hidden, targets = self.hidden_states(samples, path, cp_group, self.vision_inputs)
        if whole_logits.are_needed(samples) and not self._is_critic:
            head = partial(self._scaled_logits, path)
            hidden = hidden.index_select(0, targets.rows)
            outputs = whole_logits.outputs(head, hidden, samples, targets, self._text_config.vocab_size, entropy_grad)
        else:
            outputs = self.outputs(hidden, targets, path, entropy_grad)
        return gather_over_cp(outputs, targets, cp_group)

    def with_gathered_weights(self, function: Callable[[], Result]) -> Result:
        """Calls the function. The backend registers this with FSDP, which then treats it as a forward pass."""
        return function()

    def blocks(self) -> list[nn.Module]:
        """The language model's transformer blocks. Each runs once for every micro-batch."""
        decoder = architecture.decoder(self.lm)
        block_classes = set(decoder._no_split_modules or ())

        def is_block(module: nn.Module) -> bool:
            # FSDP gives a module a class of its own, derived from the original.
            return any(base.__name__ in block_classes for base in type(module).__mro__)

        blocks = [module for module in decoder.modules() if is_block(module)]
        nested = {module for block in blocks for module in block.modules() if module is not block}
        # FSDP must keep tied weights together, so a block that shares any stays with the root.
        uses = Counter(parameter for _, parameter in self.lm.named_parameters(remove_duplicate=False))
        shared = {parameter for parameter, count in uses.items() if count > 1}
        return [block for block in blocks if block not in nested and shared.isdisjoint(block.parameters())]

    def vision_blocks(self) -> list[nn.Module]:
        """The transformer blocks of the vision tower, if the model is trained with images."""
        if not self.vision_inputs:
            return []
        decoder_modules = set(architecture.decoder(self.lm).modules())
        return [
            module
            for module in self.lm.modules()
            if isinstance(module, GradientCheckpointingLayer) and module not in decoder_modules
        ]

    def hidden_states(
        self,
        samples: Sequence[Sample],
        path: ForwardPath,
        cp_group: ProcessGroup | None,
        vision_inputs: VisionInputs | None,
    ) -> tuple[Tensor, LossTargets]:
        """Returns [token, width] for this rank's tokens, and their targets. With `own_logits` they are the logits."""
        shares_prompts = path.packing is Packing.SHARED_PROMPTS
        packed = PackedBatch.of(
            samples, total_multiple=cp_group.size() if cp_group else 1, share_prompts=shares_prompts
        )
        cp_slice = packed.cp_slice(cp_group.rank(), cp_group.size()) if cp_group else slice(None)
        if path.packing is Packing.NONE:
            hidden = self._run_unpacked(packed, own_logits=path.own_logits)
        else:
            inputs, image_spans = self._packed_inputs(packed, cp_slice, vision_inputs)
            segments = AttentionSegments.of(packed.lengths, packed.prefixes if shares_prompts else None, self._device)
            segments = replace(segments, images=image_spans)
            self.packed_layers.expect(packed.lengths)
            self._expect_routes(packed[cp_slice].routes)
            output = architecture.decoder(self.lm)(**inputs, segments=segments, cp_group=cp_group, use_cache=False)
            hidden = output.last_hidden_state[0].to(self._dtype)  # Some keep their residual in float32.
        return hidden, packed[cp_slice].loss_targets(self._device)

    def outputs(self, hidden: Tensor, targets: LossTargets, path: ForwardPath, entropy_grad: bool = False) -> Tensor:
        """Applies the head to the results of `hidden_states`."""
        if self._is_critic:
            return critic_values(hidden, targets, self.lm.score.weight)
        if path.own_logits:
            return logprobs_by_autograd(partial(_logprobs, entropy_grad, 1), hidden, targets, hidden.shape[1])
        if not self._has_plain_head():
            head = partial(self._unfused_head, entropy_grad)
            return logprobs_by_autograd(head, hidden, targets, self._text_config.vocab_size)
        weight = self.lm.get_output_embeddings().weight
        scales = self._logit_scale() / targets.temperatures
        hidden = hidden.index_select(0, targets.rows)
        return logprobs_and_entropies(hidden, weight, targets.tokens, scales, entropy_grad)

    def run_own_forward(self, inputs: dict[str, Tensor], *, logits: bool) -> Tensor:
        """Runs the model as transformers does. Returns [sample, token, width]: the logits, or what the head takes."""
        self.packed_layers.expect(None)
        if logits:
            own_logits: Tensor = self.lm(**inputs, use_cache=False).logits
            return own_logits
        head_inputs: list[Tensor] = []

        def intercept(_head: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            head_inputs.append(arguments[0])
            return arguments[0][:, :1]  # The head then has next to nothing to compute.

        with self.lm.get_output_embeddings().register_forward_pre_hook(intercept):
            self.lm(**inputs, use_cache=False)
        return head_inputs[0]

    def _run_unpacked(self, packed: PackedBatch, *, own_logits: bool) -> Tensor:
        """Gives each sample a row of its own.

        All ranks must run each block equally often, so a preference pair goes as one batch. Its padding is on the
        right, where a causal model needs no mask for it.
        """
        rows = pad_sequence(list(packed.inputs.split(packed.lengths)), batch_first=True)
        routes = packed.routes
        if routes is not None:
            routes = pad_sequence(list(routes.split(packed.lengths)), batch_first=True, padding_value=NO_EXPERT)
        self._expect_routes(None if routes is None else routes.flatten(0, 1))
        outputs = self.run_own_forward({"input_ids": upload(rows, self._device)}, logits=own_logits)
        return torch.cat([row[:length] for row, length in zip(outputs, packed.lengths, strict=True)])

    def _expect_routes(self, routes: Tensor | None) -> None:
        """Sets the routes to replay. They hold until the next micro-batch, and so for any recomputation."""
        self.router_replay.routes = None if routes is None else upload(routes, self._device)

    def _packed_inputs(
        self, packed: PackedBatch, cp_slice: slice, vision_inputs: VisionInputs | None
    ) -> tuple[dict[str, Any], ImageSpans | None]:
        """Returns the language model's arguments, and the images within which attention is not causal."""
        tokens = upload(packed.inputs, self._device)
        positions = upload(packed.positions, self._device)
        if not vision_inputs:
            return {"input_ids": tokens[None, cp_slice], "position_ids": positions[None, cp_slice]}, None
        inputs, image_mask = vision_inputs.inputs(tokens, positions, packed.lengths, packed.images, cp_slice)
        sees_whole_images = vision_inputs.family.sees_whole_images and any(packed.images)
        return inputs, ImageSpans.of(image_mask, packed.lengths) if sees_whole_images else None

    def _has_plain_head(self) -> bool:
        """Whether the logits are one matrix product, with no bias and no soft cap."""
        head = self.lm.get_output_embeddings()
        soft_cap = getattr(self._text_config, "final_logit_softcapping", None)
        return type(head) is nn.Linear and head.bias is None and not soft_cap

    def _logit_scale(self) -> float:
        """The factor that some families apply between the head and the softmax."""
        config = self._text_config
        multiplier = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1
        return multiplier / (getattr(config, "logits_scaling", None) or 1)

    def _unfused_head(self, entropy_grad: bool, hidden: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
        return _logprobs(entropy_grad, self._logit_scale(), self._unscaled_logits(hidden), targets, temperatures)

    def _scaled_logits(self, path: ForwardPath, hidden: Tensor) -> Tensor:
        return hidden if path.own_logits else self._unscaled_logits(hidden) * self._logit_scale()

    def _unscaled_logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.lm.get_output_embeddings()(hidden).float()
        if soft_cap := getattr(self._text_config, "final_logit_softcapping", None):
            logits = soft_cap * torch.tanh(logits / soft_cap)
        return logits


def _logprobs(entropy_grad: bool, scale: float, logits: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
    """Returns [target, 2], with the log-prob and the entropy."""
    all_logprobs = (logits.float() * (scale / temperatures[:, None])).log_softmax(-1)  # [target, vocabulary]
    logprobs = all_logprobs.gather(1, targets[:, None])
    if not entropy_grad:
        all_logprobs = all_logprobs.detach()
    entropies = -(all_logprobs.exp() * all_logprobs).sum(-1, keepdim=True)
    return torch.cat([logprobs, entropies], 1)
