"""Bad uses of the fields that tie a run to its past and to other runs."""

from tests.support.common import PROGRAM

FROM_SFT = {"fromRun": {"name": "sft"}}
HELD_OUT = {"data": {"eval": [{"path": "org/held"}]}}
LOSERS = {"sweep": {"stopLosers": {"atSteps": [10]}}}
REWIND = {"resume": {"rewind": {"step": 2}}}

BAD_SPECS = [
    ({"model": {"name": None, "dtype": "float32"}}, "spec.model.name", "or else give fromRun"),
    ({"model": FROM_SFT}, "spec.model.fromRun", "takes the place of name"),
    ({"model": FROM_SFT | {"name": None, "revision": "v1"}}, "spec.model.fromRun", "takes the place of name"),
    (
        {"model": {"name": None, "fromRun": {"name": "sft", "checkpoint": "last"}}},
        "spec.model.fromRun.checkpoint",
        "best, latest or a step",
    ),
    (
        {"model": {"name": None, "fromRun": {"name": "sft", "checkpoint": -1}}},
        "spec.model.fromRun.checkpoint",
        "best, latest or a step",
    ),
    (LOSERS, "spec.sweep.stopLosers", "needs data.eval"),
    (LOSERS | HELD_OUT | {"mode": "evaluate"}, "spec.sweep.stopLosers", "the mode train or learn"),
    (REWIND | HELD_OUT | {"mode": "evaluate"}, "spec.resume.rewind", "needs the mode train or learn"),
    (REWIND | PROGRAM, "spec.resume.rewind", "only our trainer"),
]
