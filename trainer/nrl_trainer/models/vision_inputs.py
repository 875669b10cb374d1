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

    @property
    def family(self) -> vision.VisionFamily:
        return vision.FAMILIES[self.model.config.model_type]

    def prompt_inputs(self, prompt: Tensor, images: Images) -> dict[str, Any]:
        """The keyword arguments for one prompt, for a language model with transformers' own attention."""
        positions = torch.arange(len(prompt), device=prompt.device)
        inputs, image_mask = self.inputs(prompt, positions, [len(prompt)], [images])
        if images and self.family.sees_whole_images:
            inputs["attention_mask"] = self.model.create_masks_for_generate(
                self.model.config, attention_mask=None, past_key_values=None, token_type_ids=image_mask[None], **inputs
            )
        return inputs

    def inputs(
        self,
        tokens: Tensor,
        text_positions: Tensor,
        lengths: Sequence[int],
        images: Sequence[Images],
        cp_slice: slice = slice(None),
    ) -> tuple[dict[str, Any], Tensor]:
        """The language model's keyword arguments for `tokens[cp_slice]`, and which of all tokens stand for images.

        `tokens` is [token], and holds segments of `lengths` end to end. One with images is a whole sample.
        """
        distinct_files = dict.fromkeys(file for files in images for file in files)
        encoded = {file: self._encode(file) for file in distinct_files}
        images_by_sample = [[encoded[file] for file in files] for files in images]

        masks = []
        positions = []
        segments = zip(tokens.split(list(lengths)), text_positions.split(list(lengths)), images_by_sample, strict=True)
        for sample, sample_positions, sample_images in segments:
            masks.append(self._image_mask(sample, sample_images))
            positions.append(self._positions(sample, sample_positions, masks[-1], sample_images))
        mask = torch.cat(masks)
        inputs: dict[str, Any] = {"position_ids": torch.cat(positions, -1)[..., cp_slice]}

        embeddings = self.model.get_input_embeddings()(tokens[cp_slice])  # [token, width]
        if encoded:
            features = torch.cat([image.features for sample_images in images_by_sample for image in sample_images], 1)
            feature_indices = (mask.cumsum(0) - 1)[cp_slice][mask[cp_slice]]
            input_features, *deeper_features = features.to(embeddings.dtype)[:, feature_indices]
            embeddings = embeddings.masked_scatter(mask[cp_slice, None], input_features)
            if deeper_features:
                inputs |= {"visual_pos_masks": mask[None, cp_slice], "deepstack_visual_embeds": deeper_features}
        return inputs | {"inputs_embeds": embeddings[None]}, mask

    def process(self, file: bytes) -> tuple[list[int], dict[str, Tensor]]:
        """The tokens that stand for an image file, and the tensors that the vision tower takes."""
        settings = self.family.fewest_tokens if self.fewest_tokens else {}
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

    def _positions(self, sample: Tensor, text_positions: Tensor, mask: Tensor, images: list[_EncodedImage]) -> Tensor:
        """A sample's position ids: [1, token], or under M-RoPE [3, 1, token]."""
        plain = text_positions[None]
        base_model = self.model.base_model
        if not hasattr(base_model, "get_rope_index"):
            return plain
        if not images:
            return plain.expand(3, 1, -1)
        grids = torch.cat([image.grid for image in images if image.grid is not None])
        positions: Tensor = base_model.get_rope_index(sample[None], mask[None].int(), image_grid_thw=grids)[0]
        return positions
