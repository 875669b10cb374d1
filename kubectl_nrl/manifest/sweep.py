"""The runs that `--set` with several values makes, and their names."""

import hashlib
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kubectl_nrl.manifest import overrides
from kubectl_nrl.manifest.document import FieldPath
from kubectl_nrl.manifest.overrides import Override
from nrl_api.errors import UserError, one_line
from nrl_api.names import GROUP
from nrl_api.schema.openapi import dotted
from nrl_api.schema.string_types import RUN_NAME_LENGTH

MAX_RUNS = 64
LABEL = f"{GROUP}/sweep"
_DIGEST_LENGTH = 6
_STEM_LENGTH = 16  # What a long name keeps of the base name, at least.
_VALUE_LENGTH = 24
_SAYS_NOTHING = ("name", "path", "value")

Point = list[tuple[Override, object]]  # Each flag, with the value that one run takes of it.


def read(settings: Sequence[str]) -> list[Override]:
    given = [overrides.parse(setting, MAX_RUNS) for setting in settings]
    for index, each in enumerate(given):
        if any(each.place[: len(later.place)] == later.place for later in given[index + 1 :]):
            given[index] = replace(each, values=each.values[:1])  # It loses, but may have made an item of a list.
    if (count := math.prod(len(each.values) for each in given)) > MAX_RUNS:
        sizes = " × ".join(f"{each.path} ({len(each.values)})" for each in axes(given))
        raise UserError(f"--set: {sizes} makes {count} runs, but a sweep may have at most {MAX_RUNS}; split it")
    for each in given:
        for index, value in enumerate(each.values):
            if value in each.values[:index]:
                raise UserError(f"--set {each.path}: {_shown(value)} is given twice; give each value once")
    return given


def axes(given: list[Override]) -> list[Override]:
    return [each for each in given if len(each.values) > 1]


def points(given: list[Override]) -> list[Point]:
    """The last flag varies fastest."""
    return [list(zip(given, values, strict=True)) for values in itertools.product(*(each.values for each in given))]


def describe(point: Point) -> str:
    return " ".join(f"{each.path}={_shown(value)}" for each, value in point if len(each.values) > 1)


def names(base: str, runs: list[Point]) -> list[str]:
    """A run's name comes from its own values, so it stays when a sweep is reordered or gains a value."""
    plain = [_name(base, point, with_digest=False) for point in runs]
    counts = Counter(plain)
    return [_name(base, point, with_digest=counts[name] > 1) for name, point in zip(plain, runs, strict=True)]


def _name(base: str, point: Point, with_digest: bool) -> str:
    swept = sorted(((each.place, value) for each, value in point if len(each.values) > 1), key=lambda x: dotted(x[0]))
    words = [_word(place, 1) for place, _ in swept]
    words = [_word(place, words.count(word)) for (place, _), word in zip(swept, words, strict=True)]
    texts = [_text(value) for _, value in swept]
    slugs = [_slug(text) for text in texts]
    suffix = "-".join(filter(None, itertools.chain(*zip(words, slugs, strict=True))))
    if suffix and not with_digest and slugs == texts and len(f"{base}-{suffix}") <= RUN_NAME_LENGTH:
        return f"{base}-{suffix}"
    # Something is lost, so a digest stands for it.
    digest = hashlib.sha256(json.dumps([base, swept], sort_keys=True).encode()).hexdigest()[:_DIGEST_LENGTH]
    room = RUN_NAME_LENGTH - _DIGEST_LENGTH - 1
    stem = base[: max(_STEM_LENGTH, room - len(suffix) - 1)].rstrip("-")
    return f"{f'{stem}-{suffix}'[:room].rstrip('-')}-{digest}"


def _word(place: FieldPath, count: int) -> str:
    """For the last `count` keys: seed for seed, lr for learningRate, and model for model.name."""
    keys = [key for key in place if isinstance(key, str) and key not in _SAYS_NOTHING][-count:]
    parts = [re.findall(r"[A-Z]?[a-z0-9]+", key) for key in keys]
    return "-".join("".join(part if len(each) == 1 else part[0] for part in each) for each in parts if each).lower()


def _text(value: object) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace("e-0", "e-").replace(".", "p")
    if isinstance(value, dict | list):
        return f"[{' '.join(map(_text, value.values() if isinstance(value, dict) else value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _slug(text: str) -> str:
    """Models and files differ at the end of their paths, and prose at its start."""
    telling = text if " " in text else text.rstrip("/").rpartition("/")[2]
    return "-".join(re.findall(r"[a-z0-9]+", telling.lower()))[:_VALUE_LENGTH].rstrip("-")


def _shown(value: object) -> str:
    return one_line(json.dumps(value, ensure_ascii=False), 60)
