"""Whichever pod comes first creates the folders of a claim that other users of its group need too."""

import hashlib
import stat
import subprocess
import sys

import pytest

from nrl_api.protocol.job_config import JobConfig
from tests.support.common import spec


def run_as_in_a_pod(module, *arguments):
    return subprocess.run([sys.executable, "-m", module, *arguments], input=b"code", umask=0o022, check=False)


def test_an_upload_leaves_its_folder_writable_by_the_group(tmp_path):
    run_as_in_a_pod("nrl_operator.transfer", "write", tmp_path / "code/a.tar.gz", hashlib.sha256(b"code").hexdigest())
    assert (tmp_path / "code").stat().st_mode & stat.S_IWGRP


@pytest.mark.slow
def test_so_does_a_preflight(tmp_path):
    folders = {"run_directory": str(tmp_path / "runs/a"), "channel": str(tmp_path), "door": str(tmp_path)}
    missing = {"model": {"name": "./no-model"}, "data": {"train": {"path": "./no-rows.jsonl"}}}
    job_config = JobConfig(name="a", attempt=1, spec=spec(**missing), purpose="preflight", **folders)
    (tmp_path / "job.json").write_text(job_config.dumps())
    run_as_in_a_pod("nrl_trainer", tmp_path / "job.json")
    assert (tmp_path / "runs").stat().st_mode & stat.S_IWGRP
