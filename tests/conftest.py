import os

import pytest
from hypothesis import settings

from kubectl_nrl import main
from kubectl_nrl.local import job
from tests.support.common import tiny_project

pytest_plugins = [f"tests.support.fixtures.{name}" for name in ("doctor", "models", "stores", "ui")]

os.environ.update(job.private_ray())  # Ray reads these as it is imported.
settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Keeps the tests that share a fixture in one process: those of the cluster, and those of each other file."""
    for item in items:
        file = item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group("cluster" if file.startswith("e2e/") else file))


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    return tiny_project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def nrl(capsys):
    """The plugin, in this process: its exit code, output and errors."""

    def run(*arguments):
        capsys.readouterr()
        code = main.run([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run
