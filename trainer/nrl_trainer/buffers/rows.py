"""The stored form of a group: a row for each episode. Plain columns are for people, and `data` is exact."""

import json
import math
import re
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any, TypedDict

from nrl_api.schema.base import Json
from nrl_trainer.experience import Episode, Group, LengthLimit, Prompt
from nrl_trainer.samples import Completion, Images, Sample

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")  # PostgreSQL takes no NUL, and UTF-8 has no surrogates.


class EpisodeRow(TypedDict):
    step: int
    position: int
    episode: int
    prompt: str
    text: str | None
    reward: float | None
    data: str | None  # The whole group, in its first row.


def rows_of(group: Group, step: int, position: int) -> list[EpisodeRow]:
    content = group.prompt.content
    prompt = _legible(content if isinstance(content, str) else json.dumps(_plain(content), ensure_ascii=False))
    shown: list[tuple[str | None, float | None]] = [(_legible(e.text), _finite(e.reward)) for e in group.episodes]
    return [
        EpisodeRow(
            step=step,
            position=position,
            episode=at,
            prompt=prompt,
            text=text,
            reward=reward,
            data=None if at else encode(group),
        )
        for at, (text, reward) in enumerate(shown or [(None, None)])
    ]


def encode(group: Group) -> str:
    """ASCII. Python writes each float with the digits that give its bits back."""
    prompt = group.prompt
    images: dict[bytes, int] = {}

    def numbers(some: Images) -> list[int]:
        return [images.setdefault(image, len(images)) for image in some]

    def sample(each: Sample) -> Json:
        tokens = None if each.prompt == prompt.tokens else each.prompt
        return {"prompt": tokens, "reply": _encode_completion(each.completion), "images": numbers(each.images)}

    def episode(each: Episode) -> Json:
        """It has been scored, so what only its rewards read or logged is left out."""
        return {
            "samples": list(map(sample, each.samples)),
            "text": each.text,
            "messages": _plain(each.messages),
            "reward": each.reward,
            "parts": each.parts,
        }

    row = {"content": _plain(prompt.content), "columns": _plain(prompt.columns), "images": numbers(prompt.images)}
    document: Json = {
        "prompt": vars(prompt) | row,
        "episodes": list(map(episode, group.episodes)),
        "images": list(images),
    }
    document["limit"] = group.limit and vars(group.limit)
    return json.dumps(document, separators=(",", ":"), default=_plain)


def decode(data: str) -> Group:
    document = json.loads(data)
    images = [b64decode(each, validate=True) for each in document["images"]]

    def with_images(fields: Json) -> Json:
        return fields | {"images": tuple(images[number] for number in fields["images"])}

    def sample(fields: Json) -> Sample:
        tokens = prompt.tokens if fields["prompt"] is None else fields["prompt"]
        return Sample(tokens, _decode_completion(fields["reply"]), with_images(fields)["images"])

    prompt = Prompt(**with_images(document["prompt"]))
    episodes = [Episode(**each | {"samples": tuple(map(sample, each["samples"]))}) for each in document["episodes"]]
    return Group(prompt, episodes, document["limit"] and LengthLimit(**document["limit"]))


def _encode_completion(completion: Completion) -> Json:
    """Returns a completion under the keys of the stored format, which do not follow the names of its fields."""
    return {
        "tokens": completion.tokens,
        "logprobs": completion.logprobs,
        "cut_off": completion.truncated,
        "weight_version": completion.weight_version,
        "temperature": completion.temperature,
        "own": completion.loss_mask,
    }


def _decode_completion(fields: Json) -> Completion:
    return Completion(
        tokens=fields["tokens"],
        logprobs=fields["logprobs"],
        truncated=fields["cut_off"],
        weight_version=fields["weight_version"],
        temperature=fields["temperature"],
        loss_mask=fields["own"],
    )


def _plain(value: Any) -> Any:
    """What JSON has no form for becomes text."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return b64encode(value).decode()
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)  # NumPy's numbers and arrays have it.


def _legible(text: str) -> str:
    return _UNSTORABLE.sub("\ufffd", text)


def _finite(reward: float | None) -> float | None:
    return float(reward) if reward is not None and math.isfinite(reward) else None
