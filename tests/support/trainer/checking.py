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


def opened(directory=None, frozen=None, *, uid="u1", weights=True, **changes):
    with tempfile.TemporaryDirectory() as empty:
        where = RunDirectory(directory or empty)
        frozen = frozen or CodeSnapshot()
        return check_run(spec(PLAIN, **changes), where, frozen, print, name="demo", uid=uid, download_weights=weights)


def refused(*arguments, **changes):
    """How the attempt would end."""
    with pytest.raises(UserError) as error:
        opened(*arguments, **changes)
    return failures.describe(error.value)


def assert_lines(lines, *words):
    """Each has its own line, and there is no other."""
    assert sorted(at for each in words for at, line in enumerate(lines) if each in line) == [*range(len(words))], lines
    assert len(lines) == len(words), lines
