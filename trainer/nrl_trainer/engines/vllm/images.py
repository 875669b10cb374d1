"""Gives vLLM a prompt's images together with our own token ids, which it would otherwise expand a second time."""

import hashlib
from dataclasses import replace
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.models import vision
from nrl_trainer.samples import Images

OPTIONS = {
    "limit_mm_per_prompt": {"image": vision.MAX_IMAGES, "video": 0},
    # With this cache, an image's tensors would come only with its first request. A group shares ours.
    "mm_processor_cache_gb": 0,
}


class ImagePrompts:
    def __init__(self, llm: Any, placeholder: int) -> None:
        self._renderer = llm.llm_engine.renderer
        self._placeholder = placeholder
        self._last: tuple[Images, dict[str, Any]] = (), {}

    def prompt(self, tokens: list[int], images: Images, salt: str) -> dict[str, Any]:
        """The salt goes into each image's key, since vLLM keeps the vision tower's outputs under that."""
        if images != self._last[0]:
            pictures = [vision.decode_image(file) for file in images]
            bare = {"prompt_token_ids": [self._placeholder] * len(images), "multi_modal_data": {"image": pictures}}
            self._last = images, self._renderer.render_cmpl([bare])[0]
        rendered = self._last[1]
        keys = [hashlib.sha256(salt.encode() + file).hexdigest() for file in images]
        return rendered | {
            "prompt_token_ids": tokens,
            "mm_placeholders": {"image": self._places(rendered, tokens)},
            "mm_hashes": {"image": keys},
            "cache_salt": salt,
        }

    def _places(self, rendered: dict[str, Any], tokens: list[int]) -> list[Any]:
        places = []
        end = 0
        for theirs in rendered["mm_placeholders"]["image"]:
            run = rendered["prompt_token_ids"][theirs.offset : theirs.offset + theirs.length]
            start = tokens.index(self._placeholder, end) - run.index(self._placeholder)
            end = start + len(run)
            if tokens[start:end] != run or tokens[end : end + 1] == [self._placeholder]:
                raise UserError(
                    "spec.rollout.engine: vLLM makes other tokens of an image than the model's processor does; "
                    "remove any image settings from engineArgs, or use transformers"
                )
            places.append(replace(theirs, offset=start))
        return places
