"""Encodes a whole group as JSON text, and decodes it again exactly.

The keys are those of the stored format, version 1, which docs/buffers.md describes. They are spelled out here, and do
not follow the names of the classes' fields.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

from nrl_api.schema.base import Json
from nrl_trainer.arrays import CompactArray
from nrl_trainer.experience import Episode, Group, LengthLimit, Prompt
from nrl_trainer.samples import Completion, Images, Sample, SamplingFilter

_ImageIndices = dict[bytes, int]  # Each image file of a group is stored once, and referred to by its index.


def encode_group(group: Group) -> str:
    """Returns the group as ASCII. Python writes each float with the digits that give its bits back."""
    image_indices: _ImageIndices = {}
    prompt = _encode_prompt(group.prompt, image_indices)
    episodes = [_encode_episode(episode, group.prompt, image_indices) for episode in group.episodes]
    document = {
        "prompt": prompt,
        "episodes": episodes,
        "images": list(image_indices),
        "limit": _encode_limit(group.limit) if group.limit else None,
    }
    return json.dumps(document, separators=(",", ":"), default=to_json_types)


def decode_group(text: str) -> Group:
    """Raises a ValueError, a LookupError, a TypeError or an OverflowError if the text is damaged."""
    document = json.loads(text)
    images = [b64decode(image, validate=True) for image in document["images"]]
    prompt = _decode_prompt(document["prompt"], images)
    episodes = [_decode_episode(fields, prompt, images) for fields in document["episodes"]]
    limit = _decode_limit(document["limit"]) if document["limit"] else None
    return Group(prompt, episodes, limit)


def to_json_types(value: Any) -> Any:
    """Converts a value to JSON's types. What JSON has no form for becomes text."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_json_types, value))
    if isinstance(value, CompactArray):
        return value.tolist()
    if isinstance(value, bytes):
        return b64encode(value).decode()
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
        return to_json_types(value.tolist())
    return str(value)


def _encode_prompt(prompt: Prompt, image_indices: _ImageIndices) -> Json:
    return {
        "where": prompt.where,
        "content": to_json_types(prompt.content),
        "tokens": prompt.tokens,
        "columns": to_json_types(prompt.columns),
        "field": prompt.field,
        "images": _encode_images(prompt.images, image_indices),
    }


def _decode_prompt(fields: Json, images: list[bytes]) -> Prompt:
    return Prompt(
        where=fields["where"],
        content=fields["content"],
        tokens=fields["tokens"],
        columns=fields["columns"],
        field=fields["field"],
        images=_decode_images(fields["images"], images),
    )


def _encode_episode(episode: Episode, prompt: Prompt, image_indices: _ImageIndices) -> Json:
    """The episode has been scored, so what only its rewards read or logged is left out."""
    return {
        "samples": [_encode_sample(sample, prompt, image_indices) for sample in episode.samples],
        "text": episode.text,
        "messages": to_json_types(episode.messages),
        "reward": episode.reward,
        "parts": episode.parts,
    }


def _decode_episode(fields: Json, prompt: Prompt, images: list[bytes]) -> Episode:
    return Episode(
        samples=tuple(_decode_sample(sample, prompt, images) for sample in fields["samples"]),
        text=fields["text"],
        messages=fields["messages"],
        reward=fields["reward"],
        parts=fields["parts"],
    )


def _encode_sample(sample: Sample, prompt: Prompt, image_indices: _ImageIndices) -> Json:
    return {
        "prompt": None if sample.prompt == prompt.tokens else sample.prompt,
        "reply": _encode_completion(sample.completion),
        "images": _encode_images(sample.images, image_indices),
    }


def _decode_sample(fields: Json, prompt: Prompt, images: list[bytes]) -> Sample:
    return Sample(
        prompt=prompt.tokens if fields["prompt"] is None else fields["prompt"],
        completion=_decode_completion(fields["reply"]),
        images=_decode_images(fields["images"], images),
    )


def _encode_completion(completion: Completion) -> Json:
    fields: Json = {
        "tokens": completion.tokens,
        "logprobs": completion.logprobs,
        "cut_off": completion.truncated,
        "weight_version": completion.weight_version,
        "temperature": completion.temperature,
        "own": completion.loss_mask,
    }
    if completion.version_changes:
        fields["version_changes"] = completion.version_changes
    if sampling_filter := completion.sampling_filter:
        fields |= {"top_p": sampling_filter.top_p, "top_k": sampling_filter.top_k, "kept": completion.kept_counts}
    return fields


def _decode_completion(fields: Json) -> Completion:
    return Completion(
        tokens=fields["tokens"],
        logprobs=fields["logprobs"],
        truncated=fields["cut_off"],
        weight_version=fields["weight_version"],
        temperature=fields["temperature"],
        loss_mask=fields["own"],
        sampling_filter=SamplingFilter(fields["top_p"], fields["top_k"]) if "top_p" in fields else None,
        kept_counts=fields.get("kept"),
        version_changes=tuple((start, version) for start, version in fields.get("version_changes", ())),
    )


def _encode_limit(limit: LengthLimit) -> Json:
    return {"tokens": limit.tokens, "whole": limit.whole}


def _decode_limit(fields: Json) -> LengthLimit:
    return LengthLimit(tokens=fields["tokens"], whole=fields["whole"])


def _encode_images(images: Images, image_indices: _ImageIndices) -> list[int]:
    return [image_indices.setdefault(image, len(image_indices)) for image in images]


def _decode_images(indices: list[int], images: list[bytes]) -> Images:
    return tuple(images[index] for index in indices)
