"""The same behaviour on a disk, on SeaweedFS's S3, on fake-gcs-server and on Azurite."""

import gc
import hashlib
import json
import pickle
import time
import uuid

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from nrl_api.errors import UserError
from nrl_api.storage import fs
from tests.support.fixtures.stores import STORES


@pytest.fixture(params=["disk", *(pytest.param(store, marks=pytest.mark.integration) for store in STORES)])
def folder(request, tmp_path):
    root = tmp_path if request.param == "disk" else request.getfixturevalue(request.param).uri
    return fs.to_path(f"{root}/{uuid.uuid4().hex}/run")


def test_what_is_written_is_listed_and_read(folder, tmp_path):
    (tmp_path / "source").write_bytes(b"copied")
    fs.replace(folder / "a", b"old")
    fs.replace(folder / "a", b"0123456789")
    fs.replace(folder / "empty", b"")
    fs.copy_in(tmp_path / "source", folder / "deep/er/b c")
    fs.replace(folder.with_name("run-2") / "neighbour", b"x")
    assert sorted(fs.names(folder)) == ["a", "deep", "empty"]
    assert fs.sizes(folder) == {"a": 10, "empty": 0, "deep/er/b c": 6}
    assert all(abs(file.modified - time.time()) < 300 for file in fs.walk(folder))
    assert fs.size(folder / "a") == 10
    assert fs.read(folder / "empty") == b""
    assert fs.read_range(folder / "a", 2, 3) == b"234"
    assert fs.read_range(folder / "a", 8, 5) == b"89"
    assert fs.sha256(folder / "deep/er/b c") == hashlib.sha256(b"copied").hexdigest()
    assert fs.names(folder / "a") == []
    assert fs.sizes(folder / "a") == {}


def test_what_is_missing_is_empty(folder):
    assert fs.names(folder) == []
    assert fs.sizes(folder) == {}
    assert fs.size(folder / "a") is None
    assert fs.sha256(folder / "a") is None
    fs.remove(folder)
    fs.remove_files(folder, ["a"])
    with pytest.raises(FileNotFoundError):
        fs.read(folder / "a")


def test_an_upload_in_parts_arrives_complete(folder):
    blocks = [bytes([number]) * (3 * 2**20 + number) for number in range(4)]
    fs.make_folder(folder)
    with fs.writing(folder / "large", part_bytes=5 * 2**20) as stream:
        for block in blocks:
            stream.write(block)
    assert fs.sha256(folder / "large") == hashlib.sha256(b"".join(blocks)).hexdigest()


def test_only_what_is_named_is_removed(folder):
    for name in ("a", "ab", "sub/a", "sub/b", "sub2/a"):
        fs.replace(folder / name, b"x")
    fs.remove(folder / "a")
    fs.remove_files(folder, ["sub/a", "never-written"])
    assert sorted(fs.sizes(folder)) == ["ab", "sub/b", "sub2/a"]
    fs.remove(folder / "sub")
    assert sorted(fs.sizes(folder)) == ["ab", "sub2/a"]


def test_a_path_travels_to_another_process_without_its_client(folder):
    fs.replace(folder / "a", b"x")
    pickled = pickle.dumps(folder / "a")
    assert b"AccountKey" not in pickled
    assert type(pickle.loads(pickled)) is type(folder)
    assert fs.read(pickle.loads(pickled)) == b"x"
    assert fs.to_path(str(folder)) == folder


@pytest.mark.integration
@pytest.mark.parametrize("store", STORES)
def test_an_object_is_created_only_once(request, store):
    file = fs.to_path(f"{request.getfixturevalue(store).uri}/{uuid.uuid4().hex}")
    fs.create_object(file, b"first")
    with pytest.raises(OSError):  # noqa: PT011 - the stores differ in how they say it
        fs.create_object(file, b"second")
    assert fs.read(file) == b"first"


@pytest.mark.integration
@pytest.mark.parametrize("store", ["gs", "az"])  # SeaweedFS makes a bucket when it is first written to.
def test_a_missing_bucket_is_an_os_error(request, store):
    request.getfixturevalue(store)
    file = fs.to_path(f"{store}://no-such-bucket/file")
    with pytest.raises(FileNotFoundError):
        fs.replace(file, b"x")
    with pytest.raises(FileNotFoundError), fs.writing(file) as stream:
        stream.write(b"x")


def test_an_unknown_store_is_refused():
    with pytest.raises(UserError, match="use s3://, gs:// or az://"):
        fs.to_path("ftp://host/folder")


def test_azure_without_an_account_is_refused_before_any_request(monkeypatch):
    for name in ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_CONNECTION_STRING"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(UserError, match="set AZURE_STORAGE_ACCOUNT_NAME"):
        fs.read(fs.to_path("az://container/file"))


def google_key(private_key):
    return json.dumps({"client_email": "nrl@example.com", "token_uri": "http://127.0.0.1", "private_key": private_key})


@pytest.mark.integration
def test_a_google_key_in_a_variable_becomes_the_clients_credentials(gs, monkeypatch):
    """No request is made, since the emulator would take any credentials."""
    key = rsa.generate_private_key(65537, 2048).private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    monkeypatch.setenv("GOOGLE_CREDENTIALS", google_key(key.decode()))
    path = fs.to_path(gs.uri)
    assert path.fs.credentials.credentials.service_account_email == "nrl@example.com"
    assert b"PRIVATE KEY" not in pickle.dumps(path)


@pytest.mark.parametrize("text", ["/var/key.json", '{"private_key": "hunter2"}', "[]", google_key("hunter2")])
def test_a_google_key_that_is_none_is_refused_and_not_shown(monkeypatch, text):
    monkeypatch.setenv("GOOGLE_CREDENTIALS", text)
    with pytest.raises(UserError, match="GOOGLE_CREDENTIALS is no service account's key") as refusal:
        fs.read(fs.to_path("gs://bucket/file"))
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("length", [5, pytest.param(fs.PART_BYTES + 5, marks=pytest.mark.slow)])
def test_a_replacement_that_fails_leaves_the_old_contents_and_no_temporary_file(folder, length):
    def fail_halfway():
        with fs.replacing(folder / "a") as stream:
            stream.write(bytes(length))
            raise ConnectionError

    fs.replace(folder / "a", b"old")
    with pytest.raises(ConnectionError):
        fail_halfway()
    gc.collect()
    assert fs.sizes(folder) == {"a": 3}


def test_a_users_file_that_is_named_like_a_temporary_one_stays(folder):
    fs.replace(folder / "a.partial", b"theirs")
    fs.replace(folder / "a", b"ours")
    assert fs.read(folder / "a.partial") == b"theirs"
