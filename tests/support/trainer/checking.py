"""The checks of a run in this process, as a preflight pod makes them."""

import tempfile

import pytest

from nrl_api.errors import UserError
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer import failures
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.preflight.checks import check_run
from tests.support.common import spec

PLAIN = {
    "data": {"train": {"path": "builtin:counting"}},
    "rewards": [{"name": "nrl_trainer.tasks.counting:reward"}],
    "rollout": {"engine": "transformers", "maxNewTokens": 8},
}


def checked_inputs(directory=None, code_snapshot=None, *, uid="u1", weights=True, **changes):
    with tempfile.TemporaryDirectory() as empty:
        run_directory = RunDirectory(directory or empty)
        code_snapshot = code_snapshot or CodeSnapshot()
        return check_run(
            spec(PLAIN, **changes), run_directory, code_snapshot, print, name="demo", uid=uid, download_weights=weights
        )


def refused(*arguments, **changes):
    """Returns the result of an attempt whose checks must fail."""
    with pytest.raises(UserError) as error:
        checked_inputs(*arguments, **changes)
    return failures.describe(error.value)


def assert_lines(lines, *words):
    """Asserts that each of `words` is in a line of its own, and that there is no other line."""
    matching_lines = [index for word in words for index, line in enumerate(lines) if word in line]
    assert sorted(matching_lines) == list(range(len(words))), lines
    assert len(lines) == len(words), lines
