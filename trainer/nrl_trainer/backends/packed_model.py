"""A transformers model that gives the log-probs of replies packed into one sequence, with no padding."""

import io
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import AttentionInterface, AutoConfig, GradientCheckpointingLayer

from nrl_api.errors import UserError
from nrl_trainer import vision
from nrl_trainer.backends import attention
from nrl_trainer.backends.head import scores
from nrl_trainer.backends.outputs import VALUE_HEAD, of_whole_pack, token_outputs, values
from nrl_trainer.backends.sight import Sight
from nrl_trainer.backends.tokens import Tokens
from nrl_trainer.samples import Images, Reply, Sample
from nrl_trainer.weights import files
from nrl_trainer.weights.pieces import Piece

_ATTENTION = "nrl_packed"


def _configured_window(module: Any) -> int | None:
    """For the families that put their window only into the mask, which we do without."""
    kinds = getattr(module.config, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


def _attend_within_samples(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    sample_lengths: list[int],
    stems: list[int | None] | None = None,
    sharing: ProcessGroup | None = None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    window = options["sliding_window"] if "sliding_window" in options else _configured_window(module)
    if sharing:
        query, key, value = (attention.to_whole_sequence(part, sharing) for part in (query, key, value))
    output = attention.attend(query, key, value, sample_lengths, stems, scaling, window)
    if sharing:
        output = attention.to_own_tokens(output, sharing)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(_ATTENTION, _attend_within_samples)


def _test_card() -> bytes:
    from PIL import Image

    Image.radial_gradient("L").resize((96, 64)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class PackedModel(nn.Module):
    def __init__(self, path: str, *, critic: bool = False, shares_prompts: bool = False) -> None:
        super().__init__()
        processor, kind = vision.processor_of(path), vision.model_class(AutoConfig.from_pretrained(path))
        attending = {"text_config": _ATTENTION, "vision_config": "sdpa"} if processor else _ATTENTION
        # Stays in eval mode: with dropout, this would not be the policy that sampled.
        self.lm: Any = kind.from_pretrained(path, dtype="auto", attn_implementation=attending).eval()
        self._critic, self._sight = False, Sight(self.lm, processor, frugal=True) if processor else None
        self._require_faithful(share=False)
        if shares_prompts:
            self._require_faithful(share=True)
        self._sight = self._sight and replace(self._sight, frugal=False)
        if critic:
            self._become_a_critic(Path(path))

    @torch.no_grad()
    def _become_a_critic(self, folder: Path) -> None:
        """Its values begin at zero, unless its files are a reward model's."""
        self._critic = True
        self.lm.set_output_embeddings(nn.Identity())
        self.lm.score = nn.Linear(self.lm.config.get_text_config().hidden_size, 1, bias=False)
        with files.opened(folder) as weights:
            head = self.lm.score.weight.zero_()
            if weights.holds(VALUE_HEAD, tuple(head.shape)):
                weights.fill([Piece(VALUE_HEAD, tuple(head.shape), (0, 0), head)])

    @torch.no_grad()
    def _require_faithful(self, *, share: bool) -> None:
        """A sample packed behind another must get the log-probs that the model's own forward pass gives it alone."""
        first, second = (Sample([start], Reply(list(range(start + 1, start + 8)), [])) for start in (3, 20))
        pixels: dict[str, Tensor] = {}
        if share:
            first, second = (replace(each, prompt=[11, 12, 13, 14]) for each in (first, second))
        if self._sight:
            run, pixels = self._sight.processed(picture := _test_card())
            first, second = (
                Sample([*each.prompt, *run, *each.prompt], each.reply, (picture,)) for each in (first, second)
            )
        tokens = torch.tensor([second.prompt + second.reply.tokens])
        if "image_grid_thw" in pixels:
            pixels["mm_token_type_ids"] = (tokens == self.lm.config.image_token_id).int()
        refusal = f"spec.model.name: {self.lm.config.model_type} cannot be trained on packed samples"
        refusal += " that share a prompt, so set spec.training.sharePrompts: false" * share
        try:
            ours = self(Tokens.of([first, second], self.lm.device, share=share), [first.images, second.images])
        except TypeError as error:
            raise UserError(f"{refusal}: {error}") from error
        count = len(second.reply.tokens)
        logits = self.lm(tokens, **pixels, sample_lengths=[len(second)], use_cache=False).logits[0, -count - 1 : -1]
        theirs = -nn.functional.cross_entropy(logits.float(), tokens[0, -count:], reduction="none")
        gap = (ours[-count:, 0] - theirs).abs().mean().item()
        if gap > (1e-3 if self.lm.dtype == torch.float32 else 0.5):
            raise UserError(f"{refusal}: their log-probs differ from the model's own by {gap:.2g}")

    def blocks(self) -> list[nn.Module]:
        """The language model's. Each runs once for every pack."""
        return [module for module in self._body().modules() if type(module).__name__ in self._body()._no_split_modules]

    def vision_blocks(self) -> list[nn.Module]:
        inner = set(self._body().modules())
        return [
            each for each in self.lm.modules() if isinstance(each, GradientCheckpointingLayer) and each not in inner
        ]

    def _body(self) -> Any:
        return self.lm.get_decoder() if self._sight else self.lm.base_model

    def forward(
        self, whole: Tokens, images: Sequence[Images], sharing: ProcessGroup | None = None, entropy: bool = False
    ) -> Tensor:
        """A row for each learned token, in order. The ranks in `sharing` each work on a stretch of the pack."""
        part = whole.stretch(sharing.rank(), sharing.size()) if sharing else slice(None)
        tokens = whole[part]
        if self._sight:
            inputs = self._sight.inputs(whole.inputs, whole.lengths, images, part)
        else:
            inputs = {"input_ids": tokens.inputs[None], "position_ids": tokens.positions[None]}
        body = self._body()
        inputs |= {"sample_lengths": tokens.lengths, "stems": tokens.stems, "sharing": sharing}
        hidden = body(**inputs, use_cache=False).last_hidden_state[0]
        if self._critic:
            outputs = values(hidden, tokens, self.lm.score.weight)
        elif self._has_a_plain_head():
            own, weight = tokens[tokens.learned], self.lm.get_output_embeddings().weight
            outputs = scores(hidden[tokens.learned], weight, own.targets, self._scale() / own.temperatures, entropy)
        else:
            outputs = token_outputs(partial(self._head, entropy), hidden, tokens, body.config.vocab_size)
        return of_whole_pack(outputs, tokens, sharing)

    def _has_a_plain_head(self) -> bool:
        head, capped = self.lm.get_output_embeddings(), getattr(self.lm.config, "final_logit_softcapping", None)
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
