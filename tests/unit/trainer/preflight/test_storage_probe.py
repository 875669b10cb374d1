"""The preflight's probe of a storage. A proxy stands in for the rules of R2 and of IAM, and patches for Mountpoint."""

import errno
import os
import uuid
from unittest import mock

import pytest

from nrl_api.causes import Cause
from nrl_api.errors import UserError
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.transfer import __main__ as transfer
from nrl_trainer import failures
from nrl_trainer.preflight import storage
from tests.support.picky_s3 import picky_s3


def check(location):
    return storage.require_usable(RunDirectory(location), "demo", "uid")


def failure_of(location):
    with pytest.raises(UserError) as raised:
        check(location)
    return failures.describe(raised.value)


def test_a_storage_that_can_take_a_checkpoint_passes_and_is_left_empty(new_directory):
    directory = check(new_directory().path)
    assert fs.sizes(directory.path) == {}


@pytest.mark.integration
def test_r2_and_a_store_without_checksum_headers_pass(s3):
    with picky_s3(s3, "even parts", "no checksum headers") as proxy:
        check(f"{s3.uri}/{uuid.uuid4().hex}")
    assert max(map(len, proxy.part_sizes.values())) == 3


@pytest.mark.integration
@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("no multipart", "it failed to upload a file in parts: Access Denied"),
        ("no deletes", "it failed to delete a file: Access Denied"),
        ("deletes do nothing", "is still there after its deletion"),
        ("no listing", "Access Denied"),
    ],
)
def test_a_store_that_cannot_take_a_checkpoint_is_refused_for_good(s3, rule, words):
    with picky_s3(s3, rule):
        result = failure_of(f"{s3.uri}/{uuid.uuid4().hex}")
    assert words in result.message
    assert result.cause is Cause.BAD_INPUT


@pytest.mark.integration
@pytest.mark.parametrize("rule", ["no deletes", "deletes do nothing"])
def test_prune_does_not_take_a_denied_delete_for_success(s3, rule):
    folder = f"{s3.uri}/{uuid.uuid4().hex}"
    fs.replace(fs.to_path(folder) / "file", b"x")
    with picky_s3(s3, rule):
        assert transfer.main("remove", folder) == transfer.REFUSED


def test_a_file_system_that_cannot_rename_a_file_is_refused(tmp_path):
    with mock.patch.object(os, "replace", side_effect=OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))):
        result = failure_of(tmp_path / "run")
    assert "it failed to replace a file" in result.message
    assert result.message.endswith("for a bucket, use spec.storage.uri")
    assert result.cause is Cause.BAD_INPUT


def test_a_full_disk_is_tried_again(tmp_path):
    with mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))):
        assert failure_of(tmp_path / "run").cause is Cause.STORAGE


@pytest.mark.integration
def test_a_wrong_key_for_azure_is_refused_for_good(az, monkeypatch):
    connection = az.environment["AZURE_STORAGE_CONNECTION_STRING"]
    key = connection.partition("AccountKey=")[2].partition(";")[0]
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection.replace(key, "A" * 43 + "="))
    forget_clients = type(fs.to_path(az.uri).fs).clear_instance_cache
    forget_clients()
    try:
        assert failure_of(f"{az.uri}/run").cause is Cause.BAD_INPUT
    finally:
        forget_clients()
