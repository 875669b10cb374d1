"""A run is our trainer's or a program of the user's own. This keeps the fields of the two apart."""

import json

from nrl_api.base import FieldError, Json, Rule

_NEEDED = ("model", "data", "rewards")
# What only our trainer reads. The API server fills in defaults, so a field is refused only with another value.
_OPTIONAL = ("resumeFrom", "algorithm.importanceCap", "checkpoints.best", "rollout.engineArgs")
_WITH_DEFAULTS = ("algorithm", "training", "rollout", "checkpoints", "debug")
NEMO_CHECKPOINTS = "checkpointing.checkpoint_dir"
_SHARED = "checkpoints.gracePeriodSeconds"
_UNUSED = "only our trainer reads this, and entrypoint takes its place"
_NO_COMMAND = "must begin with a command"
_NEMO_STORAGE = "nemo-rl writes to a file system; use claimName"
_NEMO_ROLES = "nemo-rl shares out its nodes by itself; count them all in cluster.trainer"

ENTRYPOINT_RULES = (
    *(Rule(f"has(self.entrypoint) || has(self.{field})", "required without entrypoint", field) for field in _NEEDED),
    *(Rule(f"!has(self.entrypoint) || !has(self.{field})", _UNUSED, field) for field in (*_NEEDED, *_OPTIONAL)),
    Rule("!has(self.entrypoint) || self.entrypoint[0] != ''", _NO_COMMAND, "entrypoint"),
    Rule("has(self.entrypoint) || !has(self.framework)", "needs entrypoint", "framework"),
    Rule("!has(self.framework) || !has(self.storage) || !has(self.storage.uri)", _NEMO_STORAGE, "storage.uri"),
    Rule("!has(self.framework) || !has(self.cluster.rollout)", _NEMO_ROLES, "cluster.rollout"),
)


def overrides(arguments: list[str]) -> dict[str, str]:
    """Those in Hydra's form."""
    pairs = (argument.partition("=") for argument in arguments)
    return {key.lstrip("+"): value.strip("'\"") for key, equals, value in pairs if equals}


def default_rules(defaults: Json) -> list[Rule]:
    return [
        Rule(f"!has(self.entrypoint) || !has(self.{field}) || self.{field} == {json.dumps(value)}", _UNUSED, field)
        for field, value in _unused(defaults).items()
    ]


def require_fit(spec: Json, chosen: Json) -> None:
    """`chosen` is the spec without what equals its default."""
    if "entrypoint" not in spec:
        for field in _NEEDED:
            if field not in spec:
                raise FieldError(field, "required without entrypoint")
        if "framework" in spec:
            raise FieldError("framework", "needs entrypoint")
        return
    if not spec["entrypoint"][0]:
        raise FieldError("entrypoint", _NO_COMMAND)
    for field in [*(field for field in (*_NEEDED, "resumeFrom") if field in spec), *_unused(chosen)]:
        raise FieldError(field, f"{_UNUSED}; remove it")
    if "framework" in spec:
        if "uri" in spec.get("storage", {}):
            raise FieldError("storage.uri", _NEMO_STORAGE)
        if "rollout" in spec["cluster"]:
            raise FieldError("cluster.rollout", _NEMO_ROLES)


def _unused(spec: Json) -> Json:
    found = _leaves({field: spec[field] for field in _WITH_DEFAULTS if field in spec})
    return {field: value for field, value in found.items() if field != _SHARED}


def _leaves(document: Json, prefix: str = "") -> Json:
    found: Json = {}
    for key, value in document.items():
        whole = not isinstance(value, dict) or prefix + key in _OPTIONAL
        found |= {prefix + key: value} if whole else _leaves(value, f"{prefix}{key}.")
    return found
