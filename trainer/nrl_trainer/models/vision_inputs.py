"""Turns tokens and images into what the language model within a vision-language model takes.

The model's own forward pass would do that for one sample only, and would take every placeholder for an image's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nrl_api.errors import UserError
from nrl_trainer.models import vision
from nrl_trainer.samples import Images


@dataclass(frozen=True)
class _Encoded:
    features: Tensor  # [depth, placeholder, width]. Qwen3-VL has more than one depth, and adds those to early layers.
    grid: Tensor | None  # For M-RoPE, in which a placeholder has a position in time, height and width.


@dataclass(frozen=True)
class VisionInputs:
    lm: Any
    processor: Any
    frugal: bool = False  # With as few tokens for an image as the family allows.

    def inputs(
        self, tokens: Tensor, lengths: Sequence[int], images: Sequence[Images], part: slice = slice(None)
    ) -> dict[str, Any]:
        """For `part` of the samples that lie side by side in `tokens`. Samples past the end of `images` have none."""
        encoded = {file: self._encode(file) for file in dict.fromkeys(file for some in images for file in some)}
        shown = [[encoded[file] for file in some] for some in images] + [[]] * (len(lengths) - len(images))
        samples = tokens.split(list(lengths))
        masks = [self._placeholders(sample, some) for sample, some in zip(samples, shown, strict=True)]
        positions = torch.cat([self._positions(*each) for each in zip(samples, masks, shown, strict=True)], -1)
        embeddings = self.lm.get_input_embeddings()(tokens[part])
        found: dict[str, Any] = {"position_ids": positions[..., part]}
        if encoded:
            mask = torch.cat(masks)
            features = torch.cat([each.features for some in shown for each in some], 1).to(embeddings.dtype)
            first, *deeper = features[:, (mask.cumsum(0) - 1)[part][mask[part]]]
            embeddings = embeddings.masked_scatter(mask[part, None], first)
            if deeper:
                found |= {"visual_pos_masks": mask[None, part], "deepstack_visual_embeds": deeper}
        return found | {"inputs_embeds": embeddings[None]}

    def processed(self, file: bytes) -> tuple[list[int], dict[str, Tensor]]:
        settings = vision.FAMILIES[self.lm.config.model_type] if self.frugal else {}
        return vision.process_image(self.processor, vision.decode_image(file), **settings)

    def _encode(self, file: bytes) -> _Encoded:
        device = self.lm.get_input_embeddings().weight.device
        pixels = {name: tensor.to(device) for name, tensor in self.processed(file)[1].items()}
        output = self.lm.base_model.get_image_features(**pixels, return_dict=True)
        depths = [output.pooler_output, *output.get("deepstack_features", ())]
        return _Encoded(torch.stack([torch.cat(tuple(each)) for each in depths]), pixels.get("image_grid_thw"))

    def _placeholders(self, sample: Tensor, shown: list[_Encoded]) -> Tensor:
        wanted = sum(each.features.shape[1] for each in shown)
        marked: Tensor = sample == self.lm.config.image_token_id
        if wanted and (count := int(marked.sum())) < wanted:
            raise UserError(
                f"spec.model.name: it makes {wanted} tokens of a sample's images, but the sample has room for {count}; "
                "its processor's files must match its config.json, and a buffer must come from the same model"
            )
        return marked & (marked.cumsum(0) <= wanted)

    def _positions(self, sample: Tensor, mask: Tensor, shown: list[_Encoded]) -> Tensor:
        plain = torch.arange(len(sample), device=sample.device)[None]
        if not hasattr(self.lm.base_model, "get_rope_index"):
            return plain
        if not shown:
            return plain.expand(3, 1, -1)
        grids = torch.cat([each.grid for each in shown if each.grid is not None])
        positions: Tensor = self.lm.base_model.get_rope_index(sample[None], mask[None].int(), image_grid_thw=grids)[0]
        return positions
