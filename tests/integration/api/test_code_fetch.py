"""Code from a repository and packages from an index, against real git and pip."""

import socket

import pytest

from nrl_api.causes import RetryableError
from nrl_api.code_delivery import code_fetch
from nrl_api.errors import UserError
from nrl_api.protocol.job_config import JobConfig
from nrl_pod import packages
from tests.support.code_sources import commit, git, git_server, wheel
from tests.support.common import spec


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "served/repo"
    old = commit(folder, {"app/graders.py": "old", "other.txt": ""})
    git(folder, "tag", "--annotate", "v1", "--message=v1")
    (folder / "app/inside").symlink_to("graders.py")
    (folder / "app/outside").symlink_to("../../../etc")
    middle = commit(folder, {"app/graders.py": "middle"})
    commits = {"old": old, "middle": middle, "new": commit(folder, {"app/graders.py": "new"})}
    with git_server(folder.parent, "me:token") as port, pytest.MonkeyPatch.context() as patch:
        patch.setenv("NRL_GIT_USERNAME", "me")
        patch.setenv("NRL_GIT_PASSWORD", "token\n")
        yield folder, f"http://127.0.0.1:{port}/repo", commits


def job_config(tmp_path, directory=None, **code):
    where = str(directory.path if directory else tmp_path / "run")
    return JobConfig(name="a", attempt=1, spec=spec(code=code), run_directory=where, channel="", door=str(tmp_path))


@pytest.mark.parametrize(
    ("revision", "expected"), [(None, "new"), ("main", "new"), ("v1", "old"), ("middle", "middle")]
)
def test_a_revision_is_a_branch_a_tag_or_a_commit(tmp_path, repository, revision, expected):
    _, url, commits = repository
    folder = code_fetch.stage(job_config(tmp_path, git={"url": url, "revision": commits.get(revision, revision)}))
    assert folder.commit == commits[expected]
    assert (folder.project(None) / "app/graders.py").read_text() == expected


def test_a_run_keeps_its_commit_when_the_branch_moves(tmp_path, repository, new_directory):
    served, url, commits = repository
    run = job_config(tmp_path, new_directory(), git={"url": url, "subPath": "app/"})
    (code_fetch.stage(run).project(None) / "graders.py").write_text("changed by the code itself")
    commit(served, {"app/graders.py": "newer"})
    folder = code_fetch.stage(run)
    files = {path.name: path.read_text() for path in folder.project(None).iterdir()}
    assert folder.commit == commits["new"]
    assert files == {"graders.py": "new", "inside": "new"}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"revision": "mian"}, "did you mean main?"),
        ({"revision": "abc1234"}, "all 40 digits"),
        ({"revision": "1" * 40}, "has it been pushed?"),
        ({"subPath": "other.txt"}, "has no folder other.txt"),
        ({"subPath": "absent/deeper"}, "has no folder absent/deeper"),
        ({"url": "-typo"}, "is no repository that the run may read"),
    ],
)
def test_a_mistake_is_named(tmp_path, repository, changes, words):
    source = changes | {"url": repository[1] + changes.get("url", "")}
    with pytest.raises(UserError, match=words) as caught:
        code_fetch.stage(job_config(tmp_path, git=source))
    assert not isinstance(caught.value, RetryableError)


def test_wrong_keys_are_the_users_to_mend_and_an_outage_is_not(tmp_path, repository, monkeypatch):
    monkeypatch.setenv("NRL_GIT_PASSWORD", "wrong")
    with pytest.raises(UserError, match="check the Secret's username and password"):
        code_fetch.stage(job_config(tmp_path, git={"url": repository[1], "secretName": "keys"}))
    with socket.socket() as deaf, pytest.raises(RetryableError):  # noqa: PT012
        deaf.bind(("127.0.0.1", 0))
        code_fetch.stage(job_config(tmp_path, git={"url": f"http://127.0.0.1:{deaf.getsockname()[1]}/repo"}))


def test_packages_are_installed_once_and_only_where_the_image_lacks_them(tmp_path, monkeypatch):
    wheel(tmp_path / "index", "needed", "1.0", "")
    index = wheel(tmp_path / "index", "wanted", "1.0", "VERSION = 1", requires=["needed", "pyyaml"])
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    run = job_config(tmp_path, packages=["wanted"])
    folder = code_fetch.stage(run)
    assert sorted(packages.install(["wanted"], folder)) == ["needed 1.0", "wanted 1.0"]
    code_fetch.keep_packages(run, packages.archive_file(folder))
    assert code_fetch.stage(run).import_paths([]) == [str(folder.packages)]
    assert (folder.packages / "wanted.py").read_text() == "VERSION = 1"
    assert code_fetch.stage(job_config(tmp_path, packages=["wanted>1"])).import_paths([]) == []
    with pytest.raises(UserError, match=r"spec\.code\.packages: pip says: No matching distribution found for wanted>1"):
        packages.install(["wanted>1"], folder)
