"""Gives vLLM a prompt's images together with our own token ids, which it would otherwise expand a second time."""

import hashlib
from dataclasses import replace
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.models import vision
from nrl_trainer.samples import Images


def options(family: vision.VisionFamily, gpu: bool) -> dict[str, object]:
    """The arguments of `vllm.LLM` for a model that takes images."""
    return {
        "limit_mm_per_prompt": {"image": vision.MAX_IMAGES, "video": 0},
        # With this cache, an image's tensors would come only with its first request. A group shares ours.
        "mm_processor_cache_gb": 0,
        "skip_mm_profiling": not gpu,
        "disable_chunked_mm_input": family.sees_whole_images,
    }


class ImagePrompts:
    """Builds vLLM's multimodal prompts. It keeps the last images processed, since a group's requests share them."""

    def __init__(self, llm: Any, mark: int, placeholder: int) -> None:
        """A chat template writes one `mark` for an image, and the processor turns that into `placeholder`s."""
        self._mark = mark
        self._renderer = llm.llm_engine.renderer
        self._placeholder = placeholder
        self._last_images: Images = ()
        self._last_rendered: dict[str, Any] = {}

    def prompt(self, tokens: list[int], images: Images, salt: str) -> dict[str, Any]:
        """The prompt to pass to `add_request`."""
        if images != self._last_images:
            decoded = [vision.decode_image(file) for file in images]
            images_only = {
                "prompt_token_ids": [self._mark] * len(images),
                "multi_modal_data": {"image": decoded},
            }
            self._last_rendered = self._renderer.render_cmpl([images_only])[0]
            self._last_images = images
        rendered = self._last_rendered
        # The salt goes into each image's hash, since vLLM caches the vision tower's outputs under that.
        hashes = [hashlib.sha256(salt.encode() + file).hexdigest() for file in images]
        return rendered | {
            "prompt_token_ids": tokens,
            "mm_placeholders": {"image": self._placeholder_ranges(rendered, tokens)},
            "mm_hashes": {"image": hashes},
            "cache_salt": salt,
        }

    def _placeholder_ranges(self, rendered: dict[str, Any], tokens: list[int]) -> list[Any]:
        """Finds where each image's tokens, as vLLM has made them, lie within our `tokens`."""
        ranges = []
        end = 0
        for vllm_range in rendered["mm_placeholders"]["image"]:
            image_tokens = rendered["prompt_token_ids"][vllm_range.offset : vllm_range.offset + vllm_range.length]
            # The text around the placeholders may share tokens with its neighbours, so it is left out.
            indices = [index for index, token in enumerate(image_tokens) if token == self._placeholder]
            image_tokens = image_tokens[indices[0] : indices[-1] + 1]
            is_embed = None if vllm_range.is_embed is None else vllm_range.is_embed[indices[0] : indices[-1] + 1]
            start = tokens.index(self._placeholder, end)
            end = start + len(image_tokens)
            if tokens[start:end] != image_tokens or tokens[end : end + 1] == [self._placeholder]:
                raise UserError(
                    "spec.rollout.engine: vLLM makes other tokens of an image than the model's processor does; "
                    "remove any image settings from engineArgs, or use transformers"
                )
            ranges.append(replace(vllm_range, offset=start, length=end - start, is_embed=is_embed))
        return ranges
