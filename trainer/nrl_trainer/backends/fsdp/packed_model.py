"""A transformers model that computes the log-probs of samples which are packed into one sequence."""

import io
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import AttentionInterface, AutoConfig, GradientCheckpointingLayer

from nrl_api.errors import UserError
from nrl_trainer.backends import ulysses
from nrl_trainer.backends.attention import AttentionSegments, attend
from nrl_trainer.backends.fsdp import meta_model
from nrl_trainer.backends.fused_logprobs import logprobs_and_entropies
from nrl_trainer.backends.outputs import critic_values, gather_over_cp, logprobs_by_autograd
from nrl_trainer.backends.packed_batch import PackedBatch
from nrl_trainer.backends.protocol import BackendConfig
from nrl_trainer.devices import DTYPES, device, upload
from nrl_trainer.hub.weight_files import WeightFileReader
from nrl_trainer.models import vision
from nrl_trainer.models.vision_inputs import VisionInputs
from nrl_trainer.samples import Completion, Images, Sample

_ATTENTION = "nrl_packed"  # The name under which transformers knows our attention.
_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.5}  # Between packed outputs and the model's own.


def _configured_window(module: Any) -> int | None:
    """A layer's sliding window, for the families that put it only into the mask, which we do without."""
    window: int | None = getattr(module.config, "sliding_window", None)
    layer_types = getattr(module.config, "layer_types", None)
    return window if window and (not layer_types or layer_types[module.layer_idx] == "sliding_attention") else None


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    segments: AttentionSegments,
    cp_group: ProcessGroup | None = None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Our attention, as transformers calls it: from [1, head, token, dimension] to [1, token, head, dimension]."""
    window = options["sliding_window"] if "sliding_window" in options else _configured_window(module)
    if cp_group is None:
        output = attend(query, key, value, segments, scaling, window)
    else:
        output = _context_parallel_attention(query, key, value, segments, scaling, window, cp_group)
    return output.transpose(1, 2).contiguous(), None


# It stays eager, so that every rank issues the same collectives in the same order.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _context_parallel_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: AttentionSegments,
    scale: float | None,
    window: int | None,
    cp_group: ProcessGroup,
) -> Tensor:
    query, key, value = (ulysses.gather_tokens(heads, cp_group) for heads in (query, key, value))
    return ulysses.gather_heads(attend(query, key, value, segments, scale, window), cp_group)


AttentionInterface.register(_ATTENTION, _packed_attention)


class PackedModel(nn.Module):
    """Wraps the transformers model `lm`. Its parameters are on `meta` until the backend has sharded and filled them."""

    def __init__(self, config: BackendConfig, files: WeightFileReader) -> None:
        super().__init__()
        self._config = config
        self._device = device(config.gpu)
        processor = vision.processor_of(config.model_path)
        attention = {"text_config": _ATTENTION, "vision_config": "sdpa"} if processor else _ATTENTION
        hf_config = AutoConfig.from_pretrained(config.model_path)
        # Stays in eval mode: with dropout, this would not be the policy that sampled.
        self.lm: Any = meta_model.build(hf_config, files, DTYPES[config.precision], self._device, attention).eval()
        self._vision = VisionInputs(self.lm, processor) if processor else None
        if config.is_critic:
            self.lm.set_output_embeddings(nn.Identity())
            self.lm.score = nn.Linear(hf_config.get_text_config().hidden_size, 1, bias=False, device="meta")

    def forward(
        self,
        packed: PackedBatch,
        images: Sequence[Images],
        cp_group: ProcessGroup | None = None,
        entropy_grad: bool = False,
    ) -> Tensor:
        """Returns a row of outputs for each loss token, in order. Each rank in `cp_group` computes a slice of them."""
        cp_slice = packed.cp_slice(cp_group.rank(), cp_group.size()) if cp_group else slice(None)
        hidden = self._hidden_states(packed, images, cp_slice, cp_group, self._vision)
        return self._outputs(hidden, packed[cp_slice], cp_group, entropy_grad)

    def blocks(self) -> list[nn.Module]:
        """The language model's transformer blocks. Each runs once for every micro-batch."""
        block_classes = set(self._decoder()._no_split_modules)

        def is_block(module: nn.Module) -> bool:
            # FSDP gives a module a class of its own, derived from the original.
            return any(base.__name__ in block_classes for base in type(module).__mro__)

        return [module for module in self._decoder().modules() if is_block(module)]

    def vision_blocks(self) -> list[nn.Module]:
        """The vision tower's transformer blocks, if there is one."""
        decoder_modules = set(self._decoder().modules())
        return [
            module
            for module in self.lm.modules()
            if isinstance(module, GradientCheckpointingLayer) and module not in decoder_modules
        ]

    @property
    def has_vision_tower(self) -> bool:
        return self._vision is not None

    @torch.no_grad()
    def check_packing(self, shares_prompts: bool) -> None:
        """Raises `UserError` unless a sample that is packed behind another gets the outputs that it would get alone."""
        vision_inputs = replace(self._vision, fewest_tokens=True) if self._vision else None
        refusal = f"spec.model.name: {self.lm.config.model_type} cannot be trained on packed samples"
        self._compare_with_unpacked(vision_inputs, refusal, share_prompts=False)
        if shares_prompts:
            refusal += " that share a prompt, so set spec.training.sharePrompts: false"
            self._compare_with_unpacked(vision_inputs, refusal, share_prompts=True)

    def _compare_with_unpacked(self, vision_inputs: VisionInputs | None, refusal: str, *, share_prompts: bool) -> None:
        """Packs two made-up samples, and holds the second against the model's own forward pass."""
        samples = [Sample([start], Completion(list(range(start + 1, start + 8)), [])) for start in (3, 20)]
        if share_prompts:
            samples = [replace(sample, prompt=[11, 12, 13, 14]) for sample in samples]
        pixels: dict[str, Tensor] = {}
        if vision_inputs:
            image = _test_image()
            image_tokens, pixels = vision_inputs.process(image)
            samples = [
                Sample([*sample.prompt, *image_tokens, *sample.prompt], sample.completion, (image,))
                for sample in samples
            ]
        packed = PackedBatch.of(samples, share_prompts=share_prompts)
        images = [sample.images for sample in samples]
        try:
            hidden = self._hidden_states(packed, images, slice(None), None, vision_inputs)
        except TypeError as error:
            raise UserError(f"{refusal}: {error}") from error

        second = samples[1]
        count = len(second.completion.tokens)
        tokens = torch.tensor([second.prompt + second.completion.tokens], device=self._device)
        arguments: dict[str, Any] = {name: tensor.to(self._device) for name, tensor in pixels.items()}
        if "image_grid_thw" in pixels:
            arguments["mm_token_type_ids"] = (tokens == self.lm.config.image_token_id).int()
        arguments |= {"segments": AttentionSegments.of([len(second)], None, self._device), "use_cache": False}
        if self._config.is_critic:  # Its head may be all zeros, which would hide any difference.
            compared = "hidden states"
            expected = self.lm.base_model(tokens, **arguments).last_hidden_state[0, -count - 1 : -1].float()
            gap = (hidden[-count:] - expected).norm() / expected.norm()
        else:
            compared = "log-probs"
            logits = self.lm(tokens, **arguments).logits[0, -count - 1 : -1]
            expected = -nn.functional.cross_entropy(logits.float(), tokens[0, -count:], reduction="none")
            actual = self._outputs(hidden, packed, None, entropy_grad=False)[-count:, 0]
            gap = (actual - expected).abs().mean()
        if gap.item() > _TOLERANCE[self._config.precision]:
            raise UserError(f"{refusal}: their {compared} differ from the model's own by {gap.item():.2g}")

    def _decoder(self) -> Any:
        """The language model without its head."""
        return self.lm.get_decoder() if self._vision else self.lm.base_model

    def _hidden_states(
        self,
        packed: PackedBatch,
        images: Sequence[Images],
        cp_slice: slice,
        cp_group: ProcessGroup | None,
        vision_inputs: VisionInputs | None,
    ) -> Tensor:
        """Returns [token, width], for the tokens in `cp_slice`."""
        if vision_inputs:
            inputs = vision_inputs.inputs(upload(packed.inputs, self._device), packed.lengths, images, cp_slice)
        else:
            inputs = {
                "input_ids": upload(packed.inputs[None, cp_slice], self._device),
                "position_ids": upload(packed.positions[None, cp_slice], self._device),
            }
        prefixes = packed.prefixes if self._config.shares_prompts else None
        segments = AttentionSegments.of(packed.lengths, prefixes, self._device)
        output = self._decoder()(**inputs, segments=segments, cp_group=cp_group, use_cache=False)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def _outputs(self, hidden: Tensor, local: PackedBatch, cp_group: ProcessGroup | None, entropy_grad: bool) -> Tensor:
        """Applies the head to the hidden states of this rank's tokens, which `local` has."""
        targets = local.loss_targets(self._device)
        if self._config.is_critic:
            outputs = critic_values(hidden, targets, self.lm.score.weight)
        elif self._has_plain_head():
            weight = self.lm.get_output_embeddings().weight
            scales = self._logit_scale() / targets.temperatures
            hidden = hidden.index_select(0, targets.rows)
            outputs = logprobs_and_entropies(hidden, weight, targets.tokens, scales, entropy_grad)
        else:
            head = partial(self._unfused_head, entropy_grad)
            outputs = logprobs_by_autograd(head, hidden, targets, self._decoder().config.vocab_size)
        return gather_over_cp(outputs, targets, cp_group)

    def _has_plain_head(self) -> bool:
        """Whether the logits are one matrix product, with no bias and no soft cap."""
        head = self.lm.get_output_embeddings()
        soft_cap = getattr(self.lm.config, "final_logit_softcapping", None)
        return type(head) is nn.Linear and head.bias is None and not soft_cap

    def _logit_scale(self) -> float:
        """The factor that some families apply between the head and the softmax."""
        config = self.lm.config
        return (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)

    def _unfused_head(self, entropy_grad: bool, hidden: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
        logits: Tensor = self.lm.get_output_embeddings()(hidden).float()
        if soft_cap := getattr(self.lm.config, "final_logit_softcapping", None):
            logits = soft_cap * torch.tanh(logits / soft_cap)
        all_logprobs = (logits * (self._logit_scale() / temperatures[:, None])).log_softmax(-1)  # [target, vocabulary]
        logprobs = all_logprobs.gather(1, targets[:, None])
        if not entropy_grad:
            all_logprobs = all_logprobs.detach()
        entropies = -(all_logprobs.exp() * all_logprobs).sum(-1, keepdim=True)
        return torch.cat([logprobs, entropies], 1)


def _test_image() -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.radial_gradient("L").resize((96, 64)).save(file, "PNG")
    return file.getvalue()
