"""A transformers model that gives the log-probs of replies packed into one sequence, with no padding."""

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
from nrl_trainer.backends.fused_logprobs import scores
from nrl_trainer.backends.outputs import of_whole_pack, token_outputs, values
from nrl_trainer.backends.packed_batch import PackedBatch
from nrl_trainer.backends.protocol import BackendConfig
from nrl_trainer.devices import DTYPES, device, upload
from nrl_trainer.hub.weight_files import WeightFileReader
from nrl_trainer.models import vision
from nrl_trainer.models.vision_inputs import VisionInputs
from nrl_trainer.samples import Completion, Images, Sample

_ATTENTION = "nrl_packed"
_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.5}


def _configured_window(module: Any) -> int | None:
    """For the families that put their window only into the mask, which we do without."""
    window: int | None = getattr(module.config, "sliding_window", None)
    kinds = getattr(module.config, "layer_types", None)
    return window if window and (not kinds or kinds[module.layer_idx] == "sliding_attention") else None


def _attend_within_samples(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    segments: AttentionSegments,
    sharing: ProcessGroup | None = None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    window = options["sliding_window"] if "sliding_window" in options else _configured_window(module)
    if sharing is None:
        output = attend(query, key, value, segments, scaling, window)
    else:
        output = _attend_over_ranks(query, key, value, segments, scaling, window, sharing)
    return output.transpose(1, 2).contiguous(), None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_over_ranks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: AttentionSegments,
    scale: float | None,
    window: int | None,
    sharing: ProcessGroup,
) -> Tensor:
    """It stays eager, so that every rank issues the same collectives in the same order."""
    query, key, value = (ulysses.to_whole_sequence(part, sharing) for part in (query, key, value))
    return ulysses.to_own_tokens(attend(query, key, value, segments, scale, window), sharing)


AttentionInterface.register(_ATTENTION, _attend_within_samples)


def _test_card() -> bytes:
    from PIL import Image

    Image.radial_gradient("L").resize((96, 64)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class PackedModel(nn.Module):
    """Its parameters are on `meta` until the backend has sharded and filled them."""

    def __init__(self, config: BackendConfig, files: WeightFileReader) -> None:
        super().__init__()
        self._config = config
        self._device = device(config.gpu)
        processor = vision.processor_of(config.model_path)
        attention = {"text_config": _ATTENTION, "vision_config": "sdpa"} if processor else _ATTENTION
        source = AutoConfig.from_pretrained(config.model_path)
        # Stays in eval mode: with dropout, this would not be the policy that sampled.
        self.lm: Any = meta_model.build(source, files, DTYPES[config.precision], self._device, attention).eval()
        self._sight = VisionInputs(self.lm, processor) if processor else None
        if config.is_critic:
            self.lm.set_output_embeddings(nn.Identity())
            self.lm.score = nn.Linear(source.get_text_config().hidden_size, 1, bias=False, device="meta")

    @torch.no_grad()
    def require_faithful(self, shares_prompts: bool) -> None:
        """A sample packed behind another must get the outputs that the model's own forward pass gives it alone."""
        sight = self._sight and replace(self._sight, frugal=True)
        refusal = f"spec.model.name: {self.lm.config.model_type} cannot be trained on packed samples"
        self._compare_with_stock(sight, refusal, share=False)
        if shares_prompts:
            refusal += " that share a prompt, so set spec.training.sharePrompts: false"
            self._compare_with_stock(sight, refusal, share=True)

    def _compare_with_stock(self, sight: VisionInputs | None, refusal: str, *, share: bool) -> None:
        first, second = (Sample([start], Completion(list(range(start + 1, start + 8)), [])) for start in (3, 20))
        pixels: dict[str, Tensor] = {}
        if share:
            first, second = (replace(each, prompt=[11, 12, 13, 14]) for each in (first, second))
        if sight:
            run, pixels = sight.processed(picture := _test_card())
            first, second = (
                Sample([*each.prompt, *run, *each.prompt], each.completion, (picture,)) for each in (first, second)
            )
        tokens = torch.tensor([second.prompt + second.completion.tokens], device=self._device)
        pixels = {name: tensor.to(self._device) for name, tensor in pixels.items()}
        if "image_grid_thw" in pixels:
            pixels["mm_token_type_ids"] = (tokens == self.lm.config.image_token_id).int()
        packed = PackedBatch.of([first, second], share=share)
        try:
            hidden = self._hidden_states(packed, [first.images, second.images], slice(None), None, sight)
        except TypeError as error:
            raise UserError(f"{refusal}: {error}") from error

        count = len(second.completion.tokens)
        alone = pixels | {"segments": AttentionSegments.of([len(second)], None, self._device), "use_cache": False}
        if self._config.is_critic:  # Its head may be all zeros, which would hide any difference.
            theirs = self.lm.base_model(tokens, **alone).last_hidden_state[0, -count - 1 : -1].float()
            what = "hidden states"
            gap = (hidden[-count:] - theirs).norm() / theirs.norm()
        else:
            logits = self.lm(tokens, **alone).logits[0, -count - 1 : -1]
            theirs = -nn.functional.cross_entropy(logits.float(), tokens[0, -count:], reduction="none")
            ours = self._outputs(hidden, packed, None, entropy=False)[-count:, 0]
            what = "log-probs"
            gap = (ours - theirs).abs().mean()
        if gap.item() > _TOLERANCE[self._config.precision]:
            raise UserError(f"{refusal}: their {what} differ from the model's own by {gap.item():.2g}")

    def blocks(self) -> list[nn.Module]:
        """The language model's. Each runs once for every pack."""
        names = set(self._body()._no_split_modules)  # FSDP gives a module a class of its own, derived from that.
        return [each for each in self._body().modules() if names & {kind.__name__ for kind in type(each).__mro__}]

    def vision_blocks(self) -> list[nn.Module]:
        inner = set(self._body().modules())
        return [
            each for each in self.lm.modules() if isinstance(each, GradientCheckpointingLayer) and each not in inner
        ]

    @property
    def has_vision_tower(self) -> bool:
        return self._sight is not None

    def _body(self) -> Any:
        return self.lm.get_decoder() if self._sight else self.lm.base_model

    def forward(
        self, whole: PackedBatch, images: Sequence[Images], sharing: ProcessGroup | None = None, entropy: bool = False
    ) -> Tensor:
        """A row for each learned token, in order. The ranks in `sharing` each work on a stretch of the pack."""
        part = whole.stretch(sharing.rank(), sharing.size()) if sharing else slice(None)
        hidden = self._hidden_states(whole, images, part, sharing, self._sight)
        return self._outputs(hidden, whole[part], sharing, entropy)

    def _hidden_states(
        self,
        whole: PackedBatch,
        images: Sequence[Images],
        part: slice,
        sharing: ProcessGroup | None,
        sight: VisionInputs | None,
    ) -> Tensor:
        if sight:
            inputs = sight.inputs(upload(whole.inputs, self._device), whole.lengths, images, part)
        else:
            inputs = {
                "input_ids": upload(whole.inputs[None, part], self._device),
                "position_ids": upload(whole.positions[None, part], self._device),
            }
        segments = AttentionSegments.of(
            whole.lengths, whole.stems if self._config.shares_prompts else None, self._device
        )
        hidden: Tensor = self._body()(**inputs, segments=segments, sharing=sharing, use_cache=False).last_hidden_state
        return hidden[0]

    def _outputs(self, hidden: Tensor, tokens: PackedBatch, sharing: ProcessGroup | None, entropy: bool) -> Tensor:
        targets = tokens.targets_on(self._device)
        if self._config.is_critic:
            outputs = values(hidden, targets, self.lm.score.weight)
        elif self._has_a_plain_head():
            weight = self.lm.get_output_embeddings().weight
            scales = self._scale() / targets.temperatures
            outputs = scores(hidden.index_select(0, targets.rows), weight, targets.tokens, scales, entropy)
        else:
            outputs = token_outputs(partial(self._head, entropy), hidden, targets, self._body().config.vocab_size)
        return of_whole_pack(outputs, targets, sharing)

    def _has_a_plain_head(self) -> bool:
        head = self.lm.get_output_embeddings()
        capped = getattr(self.lm.config, "final_logit_softcapping", None)
        return type(head) is nn.Linear and head.bias is None and not capped

    def _scale(self) -> float:
        """What some families do between the head and the softmax."""
        config = self.lm.config
        return (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)

    def _head(self, entropy: bool, hidden: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
        logits: Tensor = self.lm.get_output_embeddings()(hidden).float()
        if cap := getattr(self.lm.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        every = (logits * (self._scale() / temperatures[:, None])).log_softmax(-1)
        logprobs = every.gather(1, targets[:, None])
        every = every if entropy else every.detach()
        return torch.cat([logprobs, -(every.exp() * every).sum(-1, keepdim=True)], 1)
