"""Keeps apart the fields of the two kinds of run: one of our trainer, and one of the user's own `entrypoint`."""

from collections.abc import Iterator

from nrl_api.schema.base import CelRule, Document, FieldError
from nrl_api.schema.cel import ValidationRule, given, marked_fields_in_use, unused
from nrl_api.schema.markers import ReadBy, paths_marked

NEMO_CHECKPOINTS = "checkpointing.checkpoint_dir"
_TRAINER_ONLY = "only our trainer reads this, and entrypoint takes its place; remove it"
_NO_COMMAND = "must begin with a command"
_HAS_ENTRYPOINT = given("entrypoint")
_HAS_FRAMEWORK = given("framework")

COMMAND_RULE = CelRule("!has(self.entrypoint) || self.entrypoint[0] != ''", _NO_COMMAND, "entrypoint")


def require_command(entrypoint: list[str] | None) -> None:
    """Makes the check of `COMMAND_RULE` offline."""
    if entrypoint and not entrypoint[0]:
        raise FieldError("entrypoint", _NO_COMMAND)


def overrides(arguments: list[str]) -> dict[str, str]:
    """Returns the `key=value` arguments of a command, as Hydra reads them."""
    pairs = (argument.partition("=") for argument in arguments)
    return {key.lstrip("+"): value.strip("'\"") for key, equals, value in pairs if equals}


def validation_rules(spec_model: type[Document]) -> Iterator[ValidationRule]:
    """Yields the rules that follow from the fields' `ReadBy` markers, and those of `framework`."""
    yield ValidationRule("model", ~_HAS_ENTRYPOINT & ~given("model"), "required without entrypoint")
    shared_paths = paths_marked(spec_model, ReadBy.ANY_RUN)
    for path, is_in_use in marked_fields_in_use(spec_model, ReadBy.TRAINER).items():
        if path not in shared_paths:
            yield unused(path, _HAS_ENTRYPOINT, _TRAINER_ONLY, is_in_use)
    for path, is_in_use in marked_fields_in_use(spec_model, ReadBy.ENTRYPOINT).items():
        yield unused(path, ~_HAS_ENTRYPOINT, "needs entrypoint", is_in_use)
    yield ValidationRule(
        "storage.uri", _HAS_FRAMEWORK & given("storage.uri"), "nemo-rl writes to a file system; use claimName"
    )
    yield unused(
        "cluster.rollout", _HAS_FRAMEWORK, "nemo-rl shares out its nodes by itself; count them all in cluster.trainer"
    )
