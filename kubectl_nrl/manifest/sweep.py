"""Expands `--set` flags with several values into the runs of a sweep, and names those runs."""

import hashlib
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kubectl_nrl.manifest.document import FieldPath
from kubectl_nrl.manifest.overrides import Override, parse_override
from nrl_api.errors import UserError, one_line
from nrl_api.schema.openapi import dotted
from nrl_api.schema.string_types import RUN_NAME_LENGTH

MAX_RUNS = 64
_DIGEST_LENGTH = 6
_MIN_PREFIX_LENGTH = 16  # How much of the sweep's name a shortened run name keeps, at least.
_MAX_SLUG_LENGTH = 24
_GENERIC_KEYS = ("name", "path", "value")  # These would say nothing in a run's name.

Point = list[tuple[Override, object]]  # One run of a sweep: each flag, with the value that this run takes of it.


def parse_settings(settings: Sequence[str]) -> list[Override]:
    """Parses the values of all `--set` flags, and checks the sweep that they make."""
    return checked([parse_override(setting, MAX_RUNS) for setting in settings])


def checked(overrides: Sequence[Override]) -> list[Override]:
    """Returns the overrides as they take effect, once it has checked the sweep that they make."""
    overrides = list(overrides)
    for index, override in enumerate(overrides):
        is_overridden = any(override.field[: len(later.field)] == later.field for later in overrides[index + 1 :])
        if is_overridden:  # It is no axis then, but stays, since it may have made an item of a list.
            overrides[index] = replace(override, values=override.values[:1])
    run_count = math.prod(len(override.values) for override in overrides)
    if run_count > MAX_RUNS:
        sizes = " × ".join(f"{axis.label} ({len(axis.values)})" for axis in axes(overrides))
        raise UserError(f"--set: {sizes} makes {run_count} runs, but a sweep may have at most {MAX_RUNS}; split it")
    for override in overrides:
        for index, value in enumerate(override.values):
            if value in override.values[:index]:
                raise UserError(f"--set {override.label}: {_short_json(value)} is given twice; give each value once")
    return overrides


def axes(overrides: list[Override]) -> list[Override]:
    """Returns the flags that have several values."""
    return [override for override in overrides if override.is_axis]


def points(overrides: list[Override]) -> list[Point]:
    """Returns every combination of the flags' values. The last flag varies fastest."""
    combinations = itertools.product(*(override.values for override in overrides))
    return [list(zip(overrides, values, strict=True)) for values in combinations]


def describe(point: Point) -> str:
    """Returns the values that set this run apart, such as `training.seed=0`."""
    return " ".join(f"{override.label}={_short_json(value)}" for override, value in point if override.is_axis)


def run_names(sweep_name: str, runs: list[Point]) -> list[str]:
    """Returns a distinct name for each run, such as `demo-lr-1e-6-seed-0`.

    A run's name comes from its own values, so it stays when a sweep is reordered or gains a value.
    """
    short_names = [_run_name(sweep_name, point, force_digest=False) for point in runs]
    counts = Counter(short_names)
    return [
        _run_name(sweep_name, point, force_digest=counts[name] > 1)
        for name, point in zip(short_names, runs, strict=True)
    ]


def _run_name(sweep_name: str, point: Point, force_digest: bool) -> str:
    swept = [(override.field, value) for override, value in point if override.is_axis]
    swept.sort(key=lambda pair: dotted(pair[0]))
    # Fields whose last keys give the same word are told apart by more of their keys.
    short_words = [_abbreviate(field, 1) for field, _ in swept]
    parts = []
    is_lossless = True
    for (field, value), short_word in zip(swept, short_words, strict=True):
        text = _value_text(value)
        slug = _slug(text)
        parts += [_abbreviate(field, short_words.count(short_word)), slug]
        is_lossless = is_lossless and slug == text
    suffix = "-".join(filter(None, parts))
    name = f"{sweep_name}-{suffix}"
    if suffix and is_lossless and not force_digest and len(name) <= RUN_NAME_LENGTH:
        return name

    # The name cannot say all, so a digest stands for what is lost.
    identity = json.dumps([sweep_name, swept], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:_DIGEST_LENGTH]
    max_length = RUN_NAME_LENGTH - _DIGEST_LENGTH - 1
    prefix_length = max(_MIN_PREFIX_LENGTH, max_length - len(suffix) - 1)
    prefix = sweep_name[:prefix_length].rstrip("-")
    shortened = f"{prefix}-{suffix}"[:max_length].rstrip("-")
    return f"{shortened}-{digest}"


def _abbreviate(field: FieldPath, key_count: int) -> str:
    """Returns a word for the field's last keys: seed for seed, lr for learningRate, and model for model.name."""
    keys = [key for key in field if isinstance(key, str) and key not in _GENERIC_KEYS]
    abbreviations = []
    for key in keys[-key_count:]:
        words = re.findall(r"[A-Z]?[a-z0-9]+", key)
        if len(words) == 1:
            abbreviations.append(words[0])
        elif words:
            abbreviations.append("".join(word[0] for word in words))
    return "-".join(abbreviations).lower()


def _value_text(value: object) -> str:
    """Returns a value as short text: 0p7 for 0.7, and 1e-6 for 1e-06."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace("e-0", "e-").replace(".", "p")
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return f"[{' '.join(map(_value_text, items))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _slug(text: str) -> str:
    """Returns the most telling part of the text, in the characters that a name may have."""
    if " " not in text:  # Models and files differ at the end of their paths, and prose at its start.
        text = text.rstrip("/").rpartition("/")[2]
    words = re.findall(r"[a-z0-9]+", text.lower())
    return "-".join(words)[:_MAX_SLUG_LENGTH].rstrip("-")


def _short_json(value: object) -> str:
    return one_line(json.dumps(value, ensure_ascii=False), 60)
