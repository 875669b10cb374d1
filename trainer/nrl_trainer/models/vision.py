"""What the data, the trainer and the engines must agree on about images: the families, and how a file is decoded.

An image stands in a sample as a run of placeholder tokens. The first ones of a sample are its images'. Any after those
is a token that the model has generated, and is embedded like any other.
"""

import io
import json
import warnings
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line


@dataclass(frozen=True)
class VisionFamily:
    """How a vision-language family differs from the others."""

    mask_argument: str | None = None  # The argument that tells its forward pass which tokens stand for images.
    sees_whole_images: bool = False  # Whether an image's tokens attend to its later ones too.
    fewest_tokens: dict[str, bool] = field(default_factory=dict)  # Settings for its processor to make few tokens.


_QWEN = VisionFamily("mm_token_type_ids")
FAMILIES = {
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "idefics3": VisionFamily(fewest_tokens={"do_image_splitting": False}),
    "gemma3": VisionFamily("token_type_ids", sees_whole_images=True),
}
MAX_IMAGES = 64  # In one sample.
_MAX_PIXELS = 50_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # For some others, Pillow would start a program.
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def processor_of(folder: str) -> Any:
    """The processor of the vision-language model in `folder`, or None for any other model."""
    try:
        config = json.loads(Path(folder, "config.json").read_bytes()) if folder else {}
    except (OSError, ValueError):
        return None  # Whoever reads the config says what is wrong with it.
    return _load_processor(folder) if isinstance(config, dict) and str(config.get("model_type")) in FAMILIES else None


@cache
def _load_processor(folder: str) -> Any:
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(folder, trust_remote_code=False)


def process_image(processor: Any, image: Any, **settings: bool) -> tuple[list[int], dict[str, Any]]:
    """The tokens that stand for an image, without its margins, and the tensors that the model takes of it."""
    inputs = processor(
        text=[processor.image_token], images=[image], add_special_tokens=False, return_tensors="pt", **settings
    )
    tokens = inputs["input_ids"][0].tolist()
    margin_length = len(processor.tokenizer.encode(_margin(processor), add_special_tokens=False))
    tensors = {name: tensor for name, tensor in inputs.items() if name not in _TEXT_INPUTS}
    return tokens[margin_length : len(tokens) - margin_length], tensors


def with_margins(processor: Any, text: str) -> str:
    """Adds the white space that the processor writes around each image, which may share a token with the text's."""
    margin = _margin(processor)
    return text.replace(processor.image_token, f"{margin}{processor.image_token}{margin}")


def _margin(processor: Any) -> str:
    image_text: str = getattr(processor, "full_image_sequence", "")  # Only Gemma's processor has one.
    return image_text.removesuffix(image_text.lstrip())


def patch_count(processor: Any, image: Any) -> object:
    """What decides an image's tokens. It is None for a processor that makes the same tokens of all images."""
    count = getattr(processor.image_processor, "get_number_of_image_patches", None)
    return count(image.height, image.width, {}) if count else None


def decode_image(file: bytes) -> Any:
    """Decodes an image file as a viewer shows it: upright, in 8-bit colour, and on white."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = UserError(f"has more than {_MAX_PIXELS:,} pixels; scale it down")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(file), formats=_FORMATS) as opened:
            if opened.width * opened.height > _MAX_PIXELS:
                raise too_large
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16"):
                image = image.convert("I").point(lambda shade: shade / 257)
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise UserError(f"is not an image in one of the formats {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UserError(one_line(f"is damaged: {error}", 200)) from None
