"""nrl removes or rewrites only what it wrote. Each test runs on a disk and on real object stores."""

import pickle
import random
from contextlib import suppress
from unittest import mock

import pytest

from nrl_api.storage import fs
from nrl_api.storage.ownership import PRIVATE, ForeignFileError, OwnedFiles


@pytest.fixture
def owned(new_directory):
    return OwnedFiles(new_directory().path)


def contents(owned):
    names = [name for name in fs.sizes(owned.root) if not name.startswith(PRIVATE)]
    return {name: fs.read(owned.root / name) for name in names}


def test_no_sequence_of_calls_touches_a_file_of_someone_else(owned):
    rng = random.Random(0)
    expected = {}
    theirs = set()
    for turn in range(200 if fs.on_disk(owned.root) else 25):
        name = rng.choice(["a", "a.partial", "samples/step-1.jsonl"])
        data = f"{turn:03}".encode()
        file = owned.root / name
        match rng.choice(["we write", "we write", "we remove", "they write", "they remove"]):
            case "we write":
                with suppress(ForeignFileError):
                    owned.write(file, data)
                expected |= {} if name in theirs else {name: data}
            case "we remove":
                owned.remove_file(file)
                expected = {key: value for key, value in expected.items() if key != name or name in theirs}
            case "they write":
                fs.replace(file, data)
                expected[name] = data
                theirs.add(name)
            case "they remove":
                fs.remove(file)
                expected.pop(name, None)
                theirs.discard(name)
        assert contents(owned) == expected


def test_a_file_stays_ours_if_a_write_dies_after_its_receipt(owned):
    file = owned.root / "a"
    replace = fs.replace
    owned.write(file, b"old")

    def only_receipts(target, data):
        if target.suffix != ".json":
            raise OSError("full")
        replace(target, data)

    with mock.patch.object(fs, "replace", only_receipts), pytest.raises(OSError, match="full"):
        owned.write(file, b"lost")
    owned.write(file, b"new")
    assert contents(owned) == {"a": b"new"}


def test_a_claimed_folder_loses_only_the_files_that_were_claimed(owned):
    folder = owned.root / "model"
    fs.replace(folder / "README.md", b"before")
    owned.claim(folder, ["*.safetensors"])
    for name in ("a.safetensors", "adapter/b.safetensors", "notes.txt"):
        fs.replace(folder / name, b"after")
    assert owned.files(folder) == ["a.safetensors", "adapter/b.safetensors"]
    owned.remove_folder(folder)
    assert contents(owned) == {"model/README.md": b"before", "model/notes.txt": b"after"}
    assert not fs.on_disk(folder) or sorted(fs.names(folder)) == ["README.md", "notes.txt"]


def test_a_folder_that_was_never_claimed_is_neither_emptied_nor_overwritten(owned):
    folder = owned.root / "checkpoints/step-5.1.partial"
    fs.replace(folder / "weights", b"theirs")
    owned.remove_folder(folder)
    with pytest.raises(ForeignFileError, match="weights was not written by nrl") as refusal:
        owned.claim(folder)
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)
    assert contents(owned) == {"checkpoints/step-5.1.partial/weights": b"theirs"}


def test_once_a_folder_is_settled_what_is_added_or_changed_stays(owned):
    folder = owned.root / "model"
    owned.claim(folder)
    for name in ("config.json", "weights"):
        fs.replace(folder / name, b"ours")
    owned.settle(folder)
    for name in ("config.json", "README.md"):
        fs.replace(folder / name, b"mine")
    owned.remove_folder(folder)
    assert contents(owned) == {"model/config.json": b"mine", "model/README.md": b"mine"}


def test_a_link_is_not_ours_even_if_it_leads_to_what_we_wrote(tmp_path):
    owned = OwnedFiles(tmp_path)
    file = tmp_path / "a"
    owned.write(file, b"ours")
    file.rename(tmp_path / "b")
    file.symlink_to("b")
    owned.remove_file(file)
    assert file.is_symlink()
