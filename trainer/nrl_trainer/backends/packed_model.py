"""A transformers model that gives the log-probs of replies packed into one sequence, with no padding."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import AttentionInterface, AutoModelForCausalLM

from nrl_api.errors import UserError
from nrl_trainer.backends import attention
from nrl_trainer.backends.outputs import VALUE_HEAD, token_outputs, values
from nrl_trainer.backends.tokens import Tokens
from nrl_trainer.samples import Reply, Sample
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
    sharing: ProcessGroup | None = None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    window = options["sliding_window"] if "sliding_window" in options else _configured_window(module)
    if sharing:
        query, key, value = (attention.to_whole_sequence(part, sharing) for part in (query, key, value))
    output = attention.attend(query, key, value, sample_lengths, scaling, window)
    if sharing:
        output = attention.to_own_tokens(output, sharing)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(_ATTENTION, _attend_within_samples)


class PackedModel(nn.Module):
    def __init__(self, path: str, *, critic: bool = False) -> None:
        super().__init__()
        # Stays in eval mode: with dropout, this would not be the policy that sampled.
        self.lm: Any = AutoModelForCausalLM.from_pretrained(path, dtype="auto", attn_implementation=_ATTENTION).eval()
        self._critic = False
        self._require_faithful()
        if critic:
            self._become_a_critic(Path(path))

    @torch.no_grad()
    def _become_a_critic(self, folder: Path) -> None:
        """Its values begin at zero, unless its files are a reward model's."""
        self._critic = True
        self.lm.set_output_embeddings(nn.Identity())
        self.lm.score = nn.Linear(self.lm.config.hidden_size, 1, bias=False)
        with files.opened(folder) as weights:
            head = self.lm.score.weight.zero_()
            if weights.holds(VALUE_HEAD, tuple(head.shape)):
                weights.fill([Piece(VALUE_HEAD, tuple(head.shape), (0, 0), head)])

    @torch.no_grad()
    def _require_faithful(self) -> None:
        """A sample packed behind another must get the log-probs that the model's own forward pass gives it alone."""
        first, second = (Sample([start], Reply(list(range(start + 1, start + 8)), [])) for start in (3, 20))
        tokens = torch.tensor([second.prompt + second.reply.tokens])
        refusal = f"spec.model.name: {self.lm.config.model_type} cannot be trained on packed samples"
        try:
            ours = self(Tokens.of([first, second], self.lm.device))[len(first.reply.tokens) :, 0]
        except TypeError as error:
            raise UserError(f"{refusal}: {error}") from error
        logits = self.lm(tokens, sample_lengths=[len(second)], use_cache=False).logits[0, :-1].float()
        theirs = -nn.functional.cross_entropy(logits, tokens[0, 1:], reduction="none")
        gap = (ours - theirs).abs().mean().item()
        if gap > (1e-3 if self.lm.dtype == torch.float32 else 0.5):
            raise UserError(f"{refusal}: their log-probs differ from the model's own by {gap:.2g}")

    def blocks(self) -> list[nn.Module]:
        return [module for module in self.lm.modules() if type(module).__name__ in self.lm._no_split_modules]

    def forward(self, tokens: Tokens, sharing: ProcessGroup | None = None, entropy: bool = False) -> Tensor:
        """A row for each learned token, in order. The ranks in `sharing` each have a stretch of the pack."""
        hidden = self.lm.base_model(
            input_ids=tokens.inputs[None],
            position_ids=tokens.positions[None],
            sample_lengths=tokens.lengths,
            sharing=sharing,
            use_cache=False,
        ).last_hidden_state[0]
        if self._critic:
            return values(hidden, tokens, self.lm.score.weight)
        return token_outputs(partial(self._head, entropy), hidden, tokens, self.lm.config.vocab_size)

    def _head(self, entropy: bool, hidden: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
        config = self.lm.config
        logits: Tensor = self.lm.get_output_embeddings()(hidden).float()
        # What some families do between the head and the softmax.
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        every = (logits * (scale / temperatures[:, None])).log_softmax(-1)
        logprobs = every.gather(1, targets[:, None])
        every = every if entropy else every.detach()
        return torch.cat([logprobs, -(every.exp() * every).sum(-1, keepdim=True)], 1)
