"""Answers an unknown field that is a setting of verl, TRL or NeMo-RL with the field that nrl has for it."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice, takewhile
from typing import NamedTuple

from nrl_api.schema.peer_settings import SETTINGS_BY_TOPIC, Setting

_MAX_MEANINGS = 2  # A key with more, such as `name`, is too common a word to be anyone's.
_MAX_NESTED_KEYS = 200
_MAX_HINTS = 3


class _PeerName(NamedTuple):
    framework: str
    name: str
    setting: Setting


def hint(path: Sequence[str], value: object) -> str | None:
    """Returns what to say of the unknown field at `path` under `spec`, or None if it is none of theirs.

    An unknown section is looked into. A key in there counts only if the key above it agrees too, since the section may
    be one of ours that is mistyped.
    """
    keys = [key for part in path for key in part.split(".")]
    names = _best_matches(keys, min_agreeing=1)
    for nested_keys in islice(_nested_paths(keys, value), _MAX_NESTED_KEYS):
        names += _best_matches(nested_keys, min_agreeing=2)
    return "; ".join(islice(dict.fromkeys(map(_sentence, names)), _MAX_HINTS)) or None


def normalized(key: str) -> str:
    """Returns the form that a key has in both snake case and camel case."""
    return key.replace("_", "").replace("-", "").lower()


def _best_matches(keys: list[str], min_agreeing: int) -> list[_PeerName]:
    """Returns the names that end most like `keys`, one for each of our fields that they stand for."""

    def rank(candidate: _PeerName) -> tuple[int, bool]:
        pairs = zip(reversed(keys), reversed(candidate.name.split(".")), strict=False)
        agreeing = list(takewhile(lambda pair: normalized(pair[0]) == normalized(pair[1]), pairs))
        is_in_same_section = candidate.setting.ours.partition(".")[0] == keys[0]
        return len(agreeing), is_in_same_section

    def is_whole(candidate: _PeerName) -> bool:
        return candidate.name.count(".") + 1 == rank(candidate)[0]

    candidates = [name for name in _by_last_key().get(normalized(keys[-1]), ()) if rank(name)[0] >= min_agreeing]
    best_rank = max(map(rank, candidates), default=None)
    best = [candidate for candidate in candidates if rank(candidate) == best_rank]
    by_field: dict[str, _PeerName] = {}
    for candidate in sorted(best, key=is_whole, reverse=True):
        by_field.setdefault(candidate.setting.ours, candidate)
    return list(by_field.values()) if len(by_field) <= _MAX_MEANINGS else []


def _nested_paths(keys: list[str], value: object) -> Iterator[list[str]]:
    if isinstance(value, dict):
        for key, nested in value.items():
            nested_keys = [*keys, *str(key).split(".")]
            yield nested_keys
            yield from _nested_paths(nested_keys, nested)


def _sentence(peer_name: _PeerName) -> str:
    framework, name, setting = peer_name
    counterpart = f"is spec.{setting.ours} here" if setting.ours else "has no field here"
    note = f" ({setting.note.replace('`', '')})" if setting.note else ""
    return f"{framework}'s {name} {counterpart}{note}"


@cache
def _by_last_key() -> dict[str, list[_PeerName]]:
    index: dict[str, list[_PeerName]] = {}
    for settings in SETTINGS_BY_TOPIC.values():
        for setting in settings:
            for framework, names in setting.theirs.items():
                for name in names:
                    last_key = normalized(name.rpartition(".")[2])
                    index.setdefault(last_key, []).append(_PeerName(framework, name, setting))
    return index
