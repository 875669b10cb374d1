"""Turns tokens and images into the inputs of the language model within a vision-language model.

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
class _EncodedImage:
    features: Tensor  # [depth, placeholder, width]. Qwen3-VL has more than one depth, and adds those to early layers.
    grid: Tensor | None  # For M-RoPE, in which a placeholder has a position in time, height and width.


@dataclass(frozen=True)
class VisionInputs:
    """Runs a model's vision tower, and puts its features in the place of the placeholder tokens."""

    model: Any
    processor: Any
    fewest_tokens: bool = False  # Whether to make as few tokens of an image as the family allows.

    def inputs(
        self, tokens: Tensor, lengths: Sequence[int], images: Sequence[Images], cp_slice: slice = slice(None)
    ) -> dict[str, Any]:
        """The language model's keyword arguments for `tokens[cp_slice]`.

        `tokens` is [token], and holds samples of `lengths` end to end. Samples past the end of `images` have none.
        """
        distinct_files = dict.fromkeys(file for files in images for file in files)
        encoded = {file: self._encode(file) for file in distinct_files}
        images_by_sample = [[encoded[file] for file in files] for files in images]
        images_by_sample += [[]] * (len(lengths) - len(images))

        masks = []
        positions = []
        for sample, sample_images in zip(tokens.split(list(lengths)), images_by_sample, strict=True):
            masks.append(self._image_mask(sample, sample_images))
            positions.append(self._positions(sample, masks[-1], sample_images))
        inputs: dict[str, Any] = {"position_ids": torch.cat(positions, -1)[..., cp_slice]}

        embeddings = self.model.get_input_embeddings()(tokens[cp_slice])  # [token, width]
        if encoded:
            mask = torch.cat(masks)
            features = torch.cat([image.features for sample_images in images_by_sample for image in sample_images], 1)
            feature_indices = (mask.cumsum(0) - 1)[cp_slice][mask[cp_slice]]
            input_features, *deeper_features = features.to(embeddings.dtype)[:, feature_indices]
            embeddings = embeddings.masked_scatter(mask[cp_slice, None], input_features)
            if deeper_features:
                inputs |= {"visual_pos_masks": mask[None, cp_slice], "deepstack_visual_embeds": deeper_features}
        return inputs | {"inputs_embeds": embeddings[None]}

    def process(self, file: bytes) -> tuple[list[int], dict[str, Tensor]]:
        """The tokens that stand for an image file, and the tensors that the vision tower takes."""
        settings = vision.FAMILIES[self.model.config.model_type] if self.fewest_tokens else {}
        return vision.process_image(self.processor, vision.decode_image(file), **settings)

    def _encode(self, file: bytes) -> _EncodedImage:
        device = self.model.get_input_embeddings().weight.device
        _, pixels = self.process(file)
        pixels = {name: tensor.to(device) for name, tensor in pixels.items()}
        output = self.model.base_model.get_image_features(**pixels, return_dict=True)
        depths = [output.pooler_output, *output.get("deepstack_features", ())]
        features = torch.stack([torch.cat(tuple(depth)) for depth in depths])
        return _EncodedImage(features, pixels.get("image_grid_thw"))

    def _image_mask(self, sample: Tensor, images: list[_EncodedImage]) -> Tensor:
        """Which tokens stand for images. Any later placeholder is one that the model has generated."""
        needed = sum(image.features.shape[1] for image in images)
        is_placeholder: Tensor = sample == self.model.config.image_token_id
        if needed and (count := int(is_placeholder.sum())) < needed:
            raise UserError(
                f"spec.model.name: it makes {needed} tokens of a sample's images, but the sample has room for {count}; "
                "its processor's files must match its config.json, and a buffer must come from the same model"
            )
        return is_placeholder & (is_placeholder.cumsum(0) <= needed)

    def _positions(self, sample: Tensor, mask: Tensor, images: list[_EncodedImage]) -> Tensor:
        """A sample's position ids: [1, token], or under M-RoPE [3, 1, token]."""
        plain = torch.arange(len(sample), device=sample.device)[None]
        base_model = self.model.base_model
        if not hasattr(base_model, "get_rope_index"):
            return plain
        if not images:
            return plain.expand(3, 1, -1)
        grids = torch.cat([image.grid for image in images if image.grid is not None])
        positions: Tensor = base_model.get_rope_index(sample[None], mask[None].int(), image_grid_thw=grids)[0]
        return positions
