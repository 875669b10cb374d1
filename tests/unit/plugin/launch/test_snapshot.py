"""What `launch` puts in a snapshot, and how the trainer gets it back."""

import hashlib
import io
import os
import shutil
import subprocess
import tarfile
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kubectl_nrl.launch.project import ProjectFiles
from kubectl_nrl.launch.snapshot import create_archive
from kubectl_nrl.manifest.loading import load
from nrl_api.code_delivery.code_fetch import unpack_snapshot
from nrl_api.errors import UserError
from nrl_api.storage.code_folder import CodeFolder
from tests.support.code_sources import fill
from tests.support.common import PROGRAM, manifest, write_manifest


@pytest.fixture
def home(tmp_path):
    return fill(tmp_path / "my project", {"graders.py": "code"})


def snapshot(home, rows="org/data", reward="graders:score", **changes):
    document = manifest(**{"data": {"train": {"path": rows}}, "rewards": [{"name": reward}]} | changes)
    file = write_manifest(home / "run.yaml", document)
    return create_archive(load(str(file)), home.parent / "archive")


def unpack(archive):
    folder = archive.file.with_name("unpacked")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    unpack_snapshot(archive.file, archive.digest, folder)
    return CodeFolder(folder)


def listing(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def test_a_run_that_names_nothing_here_uploads_nothing(home):
    assert snapshot(home, reward="math") is None
    assert snapshot(home, reward="in_the_image:score") is None


@pytest.mark.parametrize("path", ["../rows.jsonl", "rows.jsonl", "ignored/rows.jsonl", "{}/rows.jsonl", "link.jsonl"])
def test_data_comes_from_wherever_it_is(home, path):
    fill(
        home, {".gitignore": "ignored", **dict.fromkeys(("../rows.jsonl", "rows.jsonl", "ignored/rows.jsonl"), "rows")}
    )
    (home / "link.jsonl").symlink_to("../rows.jsonl")
    path = path.format(home.parent)
    assert unpack(snapshot(home, path)).copies[path].read_text() == "rows"
    assert unpack(snapshot(home, path, "math")).project(None) is None


def test_a_data_set_is_taken_as_a_folder(home):
    fill(home.parent / "set", {"README.md": "", "main/train.parquet": "", ".git/HEAD": ""})
    data = unpack(snapshot(home, "../set/")).copies["../set/"]
    assert data.name == "set"
    assert listing(data) == {"README.md", "main/train.parquet"}


def test_a_program_takes_its_folder_unless_its_code_is_elsewhere(home):
    assert "graders.py" in listing(unpack(snapshot(home, **PROGRAM)).project(None))
    assert snapshot(home, **PROGRAM, code={"path": "/opt/app"}) is None
    fill(home, {"rows.jsonl": "rows"})
    folder = unpack(snapshot(home, "rows.jsonl", code={"git": {"url": "https://a/b"}}))
    assert listing(folder.path) == {"data/copies.json", "data/project/rows.jsonl"}


@pytest.mark.parametrize(("inside", "named"), [("lib", "fork"), ("src/lib", "fork"), ("lib", "fork/lib")])
def test_a_fork_is_found_however_it_is_laid_out(home, inside, named):
    files = {f"{inside}/__init__.py": "mine", f"{inside}/.env": "", f"{inside}/a.o": "", ".gitignore": "*.o"}
    fill(home.parent / "fork", files | {".git/HEAD": ""})
    libraries = ["/tmp/no/such/folder", f"../{named}"]
    folder = unpack(snapshot(home, reward="math", code={"libraries": libraries}))
    with pytest.raises(UserError, match="there is no folder /tmp/no/such/folder"):
        folder.import_paths(libraries)
    _, root = folder.import_paths([str(home), libraries[1]])
    assert listing(Path(root)) - {".gitignore"} == {"lib/__init__.py"}


@pytest.mark.parametrize(
    ("named", "words"), [("../absent", "there is no folder"), ("empty", "holds no Python package")]
)
def test_a_fork_that_is_none_is_refused(home, named, words):
    fill(home, {"empty/README": ""})
    with pytest.raises(UserError, match=words):
        snapshot(home, code={"libraries": [named]})


def test_the_digest_follows_the_contents_alone(home):
    first = snapshot(home).digest
    os.utime(home / "graders.py", (0, 0))
    assert snapshot(home).digest == first
    fill(home, {"graders.py": "edited"})
    assert snapshot(home).digest != first


def test_what_is_left_out_and_what_is_said(home, capsys):
    kept = {"pkg/a.py": "", "pkg/keep.log": "", "other/run.yaml": "kind: RLRun", "é ü/x": "", ".gitignore": "*.log"}
    kept |= {".nrlignore": "\ufeffnotes/\r\n!keep.log\r\n".encode("utf-16")}
    silent = {"a.log": "", "notes/a": "", "env/pyvenv.cfg": "", "out/run.yaml": "formatVersion: 1", "up.tmp": ""}
    secret = {".env": "A=b", "settings.py": f"token = 'hf_{'a' * 34}'", "x.key": "-----BEGIN RSA PRIVATE " + "KEY-----"}
    fill(home, kept | silent | secret | {"../.gitignore": "*.tmp", "../.git/HEAD": "", "../private": ""})
    for name, target in {"inside": home / "pkg/a.py", "outside": "../private", "to-key": "x.key"}.items():
        (home / name).symlink_to(target)
    os.mkfifo(home / "pipe")
    project = unpack(snapshot(home)).project(None)
    assert listing(project) == {*kept, "graders.py", "run.yaml", "inside", "to-key"}
    assert (project / "inside").resolve() == project / "pkg/a.py"
    assert (project / "to-key").exists() is False
    assert {line.split()[3].rstrip(",") for line in capsys.readouterr().err.splitlines()} == {*secret, "outside"}


def test_a_reward_that_would_be_left_out_is_an_error(home):
    fill(home, {".gitignore": "graders.py"})
    with pytest.raises(UserError, match=r"graders\.py, which would be left out"):
        snapshot(home)


def test_too_much_is_refused_at_once_with_the_largest_files(home):
    for name, size in {"small": 10**8, "large": 10**11}.items():
        os.truncate(fill(home, {name: ""}) / name, size)
    started = time.monotonic()
    with pytest.raises(UserError, match=r"The largest are .*large \(100000 MB\), .*small \(100 MB\)"):
        snapshot(home)
    assert time.monotonic() - started < 5


PATTERNS = st.lists(st.sampled_from(["a", "/a", "b/", "*.x", "!*.x", "!a", "b/a", "**/c.x", "b/*", "!b/b", "# a"]))
FILES = ["a", "c.x", "b/a", "b/c.x", "b/b/a", "b/b/c.x", "d/a/e"]


@settings(max_examples=40)
@given(top=PATTERNS, below=PATTERNS)
def test_it_ignores_what_git_does(tmp_path_factory, top, below):
    rules = {".gitignore": "\n".join(top), "b/.gitignore": "\n".join(below)}
    folder = fill(tmp_path_factory.mktemp("git"), dict.fromkeys(FILES, "") | rules)
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    untracked = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    expected = subprocess.check_output(untracked, cwd=folder, text=True).split()
    assert sorted(str(file.relative_to(folder)) for file in ProjectFiles.scan(folder).files) == sorted(expected)


@pytest.mark.parametrize(("name", "link"), [("../escaped", None), ("project/link", "/etc"), ("project/link", "../..")])
def test_an_archive_cannot_reach_out_of_its_folder(tmp_path, name, link):
    entry = tarfile.TarInfo(name)
    if link:
        entry.type = tarfile.SYMTYPE
        entry.linkname = link
    with tarfile.open(file := tmp_path / "archive", "w:gz") as archive:
        archive.addfile(entry, io.BytesIO())
    (tmp_path / "code").mkdir()
    with pytest.raises(UserError, match="cannot unpack"):
        unpack_snapshot(file, hashlib.sha256(file.read_bytes()).hexdigest(), tmp_path / "code")
    assert listing(tmp_path) == {"archive"}


def test_an_archive_that_has_changed_is_refused(home):
    archive = snapshot(home)
    archive.file.write_bytes(archive.file.read_bytes() + b"\0")
    with pytest.raises(UserError, match="has changed since the launch"):
        unpack(archive)
