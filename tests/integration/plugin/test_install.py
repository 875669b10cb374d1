"""The plugin as users get it: in an environment of its own, away from the checkout."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from e2e.cluster import tools
from e2e.cluster.shell import run, succeeds
from tests.support.common import CHECKOUT, tiny_run, write_manifest

UV = Path(sys.executable).with_name("uv")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "-C", CHECKOUT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    git = (
        "git",
        "-C",
        folder,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    )
    for command in (["init"], ["add", "."], ["commit", "--message=test"]):
        run(*git, *command)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--python", sys.executable, "--out-dir", folder, repository)
    return next(folder.glob("*.whl"))


def install(folder, *requirements):
    run(UV, "venv", "--python", sys.executable, folder)
    run(UV, "pip", "install", "--python", folder, *requirements)
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_bare_install_is_light_and_kubectl_finds_it(source, wheel, repository, tmp_path, monkeypatch):
    programs = install(tmp_path / "env", wheel if source == "wheel" else f"git+file://{repository}")
    monkeypatch.chdir(tmp_path)
    assert not any(succeeds(programs / "python", "-c", f"import {name}") for name in ("torch", "ray", "kopf"))
    assert run(programs / "python", "-I", "-c", "import nrl; print(nrl.Client.__name__)").strip() == "Client"

    tools.clients()
    kubectl = shutil.which("kubectl")
    only = {"PATH": str(programs)}
    example = CHECKOUT / "examples/quickstart.yaml"
    assert "kind: RayCluster" in run(kubectl, "nrl", "render", "-f", example, env=only)
    with pytest.raises(Exception, match=r"error: --local needs the trainer.*nrl\[trainer\]"):
        run(kubectl, "nrl", "launch", "-f", example, "--local", "--output", "out", env=only)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_with_the_trainer_extra_trains(source, wheel, repository, project, tmp_path, monkeypatch):
    """The commands are those of docs/quickstart.md."""
    programs = tmp_path / "bin"
    monkeypatch.setenv("UV_TOOL_DIR", str(tmp_path / "tools"))
    monkeypatch.setenv("UV_TOOL_BIN_DIR", str(programs))
    monkeypatch.setenv("UV_PYTHON", sys.executable)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    run(UV, "tool", "install", f"{wheel}[trainer]" if source == "wheel" else f"nrl[trainer] @ git+file://{repository}")
    file = write_manifest(project / "installed.yaml", tiny_run(rollout={"engine": "vllm"}))
    run(programs / "kubectl-nrl", "launch", "-f", file, "--local", "--output", "out")
    assert [json.loads(line)["step"] for line in Path("out/metrics.jsonl").read_text().splitlines()] == [1, 2, 3, 4]
