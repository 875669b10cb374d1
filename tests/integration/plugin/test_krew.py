"""krew's archive and manifest. Unpacking and linking, as krew does them, stand in for krew itself."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from e2e.cluster import tools
from e2e.cluster.shell import run
from nrl_api import __version__
from tests.support.common import CHECKOUT


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("krew")
    run(sys.executable, CHECKOUT / "krew/build.py", folder, "https://example.com/nrl/")
    return yaml.safe_load((folder / "nrl.yaml").read_text())["spec"], next(folder.glob("*.tar.gz"))


@pytest.fixture
def programs(built, tmp_path, monkeypatch):
    """A PATH with the plugin and the shell's few tools, and no Python."""
    spec, archive = built
    store = tmp_path / "a store"
    folder = tmp_path / "bin"
    with tarfile.open(archive) as tar:
        tar.extractall(store, filter="data")
    folder.mkdir()
    (folder / "kubectl-nrl").symlink_to(store / spec["platforms"][0]["bin"])
    (folder / "kubectl_complete-nrl").symlink_to("kubectl-nrl")
    tools.clients()
    for name in ("kubectl", "readlink", "realpath", "dirname", "mktemp", "ln", "rm"):
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    return folder


def kubectl(programs, *arguments):
    environment = os.environ | {"PATH": str(programs)}
    return subprocess.run([programs / "kubectl", *arguments], env=environment, capture_output=True, text=True)


def test_the_manifest_describes_the_archive(built):
    spec, archive = built
    (platform,) = spec["platforms"]
    assert spec["version"] == f"v{__version__}"
    assert platform["uri"] == f"https://example.com/nrl/{archive.name}"
    assert platform["sha256"] == hashlib.sha256(archive.read_bytes()).hexdigest()


@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=pytest.mark.slow)])
def test_the_launcher_installs_the_plugin_once(programs, installer):
    refused = kubectl(programs, "nrl", "--version")
    assert refused.returncode == 1
    assert "needs uv, or Python 3.11" in refused.stderr
    assert not list(programs.parent.glob("*/env*"))

    (programs / "python3").symlink_to(Path(sys.executable).resolve())
    if installer == "uv":
        (programs / "uv").symlink_to(Path(sys.executable).with_name("uv"))
    assert kubectl(programs, "__complete", "nrl", "doc").stdout == ":0\n"
    first, second = (kubectl(programs, "nrl", "--version") for _ in range(2))
    assert first.stdout == second.stdout == f"nrl {__version__}\n", first.stderr
    assert second.stderr == ""
    assert kubectl(programs, "__complete", "nrl", "doc").stdout.startswith("doctor\t")
    (programs / "kubectl").unlink()  # The checks load in a bare install, and go as far as they can without it.
    doctor = subprocess.run([programs / "kubectl-nrl", "doctor"], env={"PATH": str(programs)}, capture_output=True)
    assert b"kubectl is not on PATH" in doctor.stdout
