"""A run is our trainer's or a program of the user's own. This keeps the fields of the two apart."""

from nrl_api.schema.base import CelRule, FieldError, Json
from nrl_api.schema.cel import ValidationRule, differs, given, leaves, unused

NEMO_CHECKPOINTS = "checkpointing.checkpoint_dir"
# What only our trainer reads, and has no default.
_OPTIONAL = (
    *("model", "data", "rewards", "workflow", "warmUp", "monitors", "resumeFrom", "checkpoints.best"),
    *("algorithm.importanceSampling", "algorithm.importanceCap"),
    *("algorithm.expert", "training.epochs", "training.schedule", "evaluation.run"),
    *("rollout.engineArgs", "rollout.stop", "auxiliaryModels", "cluster.rewards", "cluster.auxiliary"),
    *("buffer.path", "buffer.url", "buffer.urlVariable", "buffer.name", "training.traceSteps"),
)
_SHARED = "checkpoints.gracePeriodSeconds"
_UNUSED = "only our trainer reads this, and entrypoint takes its place; remove it"
_NO_COMMAND = "must begin with a command"
_PROGRAM = given("entrypoint")
_FRAMEWORK = given("framework")

COMMAND_RULE = CelRule("!has(self.entrypoint) || self.entrypoint[0] != ''", _NO_COMMAND, "entrypoint")


def require_command(entrypoint: list[str] | None) -> None:
    if entrypoint and not entrypoint[0]:
        raise FieldError("entrypoint", _NO_COMMAND)


def overrides(arguments: list[str]) -> dict[str, str]:
    """Those in Hydra's form."""
    pairs = (argument.partition("=") for argument in arguments)
    return {key.lstrip("+"): value.strip("'\"") for key, equals, value in pairs if equals}


def refusals(defaults: Json) -> tuple[ValidationRule, ...]:
    """The API server fills in `defaults`, so such a field is refused only with another value."""
    defaulted = {field: value for field, value in leaves(defaults).items() if field != _SHARED}
    return (
        ValidationRule("model", ~_PROGRAM & ~given("model"), "required without entrypoint"),
        *(unused(field, _PROGRAM, _UNUSED) for field in _OPTIONAL),
        *(unused(field, _PROGRAM, _UNUSED, differs(field, value)) for field, value in defaulted.items()),
        unused("framework", ~_PROGRAM, "needs entrypoint"),
        ValidationRule(
            "storage.uri", _FRAMEWORK & given("storage.uri"), "nemo-rl writes to a file system; use claimName"
        ),
        unused(
            "cluster.rollout",
            _FRAMEWORK,
            "nemo-rl shares out its nodes by itself; count them all in cluster.trainer",
        ),
    )
