"""The parts of the sandbox's agent that need no sandbox."""

import ast
import os
import sys
from pathlib import Path

import pytest

import nrl_pod.sandbox
from nrl_pod.sandbox import cgroup, commands, folders


def test_the_agent_has_the_syntax_of_python_3_8_and_imports_only_its_library():
    for source in Path(nrl_pod.sandbox.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(source.read_text(), feature_version=(3, 8))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                assert node.level <= 1, source
                names = [] if node.level else [node.module]
            assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names, source


def test_commands_get_the_images_variables_and_not_the_pods(monkeypatch):
    for name, value in {"PATH": "/opt/conda/bin", "HOSTNAME": "a-7", "KUBERNETES_PORT": "443", "HOME": "/"}.items():
        monkeypatch.setenv(name, value)
    environment = commands.base_environment()
    assert environment["PATH"] == "/opt/conda/bin"
    assert environment["HOME"] == "/tmp"
    assert not {"HOSTNAME", "KUBERNETES_PORT"} & environment.keys()


def test_wiping_takes_any_depth_and_follows_no_link(tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept" / "file").touch()
    (tmp_path / "wiped").mkdir()
    (tmp_path / "wiped" / "link").symlink_to(tmp_path / "kept")
    parent = os.open(tmp_path / "wiped", os.O_RDONLY)
    for _ in range(1500):
        os.mkdir("deep", dir_fd=parent)
        child = os.open("deep", os.O_RDONLY, dir_fd=parent)
        os.close(parent)
        parent = child
    os.close(parent)
    list(folders.wipe(str(tmp_path / "wiped")))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "kept", "wiped"]


@pytest.mark.parametrize(
    ("limit", "statistics", "is_full"),
    [
        (2000, "file 100\nshmem 0\nsock 1700\nslab_reclaimable 100\n", True),
        (2000, "file 1000\nshmem 900\nslab_reclaimable 0\n", True),
        (2000, "file 1000\nshmem 0\nslab_reclaimable 0\n", False),
        (2000, "file 0\nshmem 0\nslab_reclaimable 1000\n", False),
        ("max", "file 0\n", False),
    ],
    ids=["sockets", "shared memory", "page cache", "dentries", "no limit"],
)
def test_only_what_cannot_be_reclaimed_fills_a_cgroup(tmp_path, limit, statistics, is_full):
    """Plain files stand in for the cgroup's."""
    for name, text in {"max": f"{limit}\n", "current": "1900\n", "stat": statistics}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert cgroup.is_nearly_full(1000, tmp_path) == is_full
