"""Specs that `validate` and the API server must both refuse: the changes, the field to blame, and words of ours."""

from tests.support.bad_specs import algorithms, buffers, core, environments, monitors, rewards, rows, sites, workflows

BAD_SPECS = [
    case
    for part in (core, algorithms, buffers, environments, monitors, rewards, rows, sites, workflows)
    for case in part.BAD_SPECS
]
BAD_NAMES = ["Upper", "1st", "a.b", "under_score", "a" * 54]
