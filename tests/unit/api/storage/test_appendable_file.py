"""Logs and metrics grow. Tests with `new_directory` run on a disk and on real object stores."""

import errno
import random
import uuid
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest

from nrl_api.storage import appendable_file, fs, segments
from nrl_api.storage.appendable_file import AppendableFile
from nrl_api.storage.ownership import OwnedFiles
from nrl_api.storage.segments import SegmentedFile


class Bucket:
    """Stands in for an object store, in memory: it counts what is asked of it, and can fail at any request."""

    def __init__(self, monkeypatch, fails=lambda: False):
        self.objects = {}
        self.requests = 0
        self.uploaded = 0
        self.fails = fails
        for name in ("sizes", "read", "read_range", "replace", "remove_files"):
            monkeypatch.setattr(fs, name, getattr(self, name))

    def request(self):
        self.requests += 1
        if self.fails():
            raise ConnectionError

    def sizes(self, _):
        self.request()
        return {name: len(data) for name, data in self.objects.items()}

    def read(self, file):
        self.request()
        return self.objects[file.name]

    def read_range(self, file, offset, length):
        return self.read(file)[offset : offset + length]

    def replace(self, file, data):
        self.request()
        self.objects[file.name] = data
        self.uploaded += len(data)

    def remove_files(self, _, names):
        for name in names:
            self.request()
            del self.objects[name]

    def contents(self):
        chain = segments._chain([segments.Segment(Path(name), int(name[16:]), int(name[:15])) for name in self.objects])
        return b"".join(self.objects[segment.file.name] for segment in chain)


@pytest.mark.parametrize("sizes", [(1200, 1200), (1, 40_000)], ids=["rows", "bursts"])
def test_objects_requests_and_uploads_stay_in_proportion(monkeypatch, sizes):
    monkeypatch.setattr(segments, "FULL_BYTES", 2**20)
    bucket = Bucket(monkeypatch)
    rng = random.Random(0)
    total = 0
    appends = 3000
    for _ in range(appends):
        SegmentedFile(Path()).append(bytes(size := rng.choice([sizes[0]] * 9 + [sizes[1]])))
        total += size
        assert len(bucket.objects) <= total // 2**20 + 120
    assert len(bucket.contents()) == total
    assert bucket.requests < 5 * appends
    assert bucket.uploaded < 8 * total


def test_a_writer_that_dies_at_any_request_leaves_the_file_before_after_or_between(monkeypatch):
    rng = random.Random(0)
    bucket = Bucket(monkeypatch, fails=lambda: rng.random() < 0.05)
    expected = b""
    for _ in range(3000):
        if rng.random() < 0.9:
            data = rng.randbytes(rng.randint(1, 30))
            try:
                SegmentedFile(Path()).append(data)
            except ConnectionError:
                assert bucket.contents() in (expected, expected + data)
            else:
                assert bucket.contents() == expected + data
        else:
            size = max(0, len(expected) - rng.randint(0, 200))
            with suppress(ConnectionError):
                SegmentedFile(Path()).truncate(size)
                assert bucket.contents() == expected[:size]
            assert expected.startswith(bucket.contents())
            assert len(bucket.contents()) >= size
        expected = bucket.contents()


def test_it_reads_back_what_was_appended_and_not_truncated(new_directory):
    path = new_directory().log(1)
    rng = random.Random(0)
    expected = b""
    reader = AppendableFile(path)
    for turn in range(30):
        if turn % 11 == 10:
            expected = expected[: rng.choice([0, len(expected) - 5])]
            AppendableFile(path).truncate(len(expected))
            assert reader.size() == len(expected)
        else:
            AppendableFile(path).append(line := f"line {turn}\n".encode())
            expected += line
        offset = rng.randint(0, len(expected))
        assert reader.read(offset, 20) == expected[offset : offset + 20]
    assert b"".join(reader.lines()) == expected
    assert appendable_file.sizes_as_read(path.parent, fs.sizes(path.parent)) == {path.name: len(expected)}
    AppendableFile(path).publish()
    assert fs.read(path) == expected


def test_a_file_that_was_written_in_one_go_goes_on_growing(new_directory):
    path = new_directory().metrics_file
    old = b"a" * (segments.FULL_BYTES + 5)
    fs.replace(path, old)
    assert AppendableFile(path).read(len(old) - 3, 10) == b"aaa"
    OwnedFiles(path.parent).adopt_file(path)
    AppendableFile(path).append(b"b")
    AppendableFile(path).publish()
    assert fs.read(path) == old + b"b"


@pytest.mark.parametrize("when", ["before", "between"])
def test_a_file_of_the_same_name_is_left_to_whoever_wrote_it(new_directory, when):
    file = AppendableFile(new_directory().metrics_file)
    if when == "between":
        file.append(b"ours 1\n")
        file.publish()
    theirs = (b"ours 1\n" if when == "between" else b"") + b"theirs\n"
    fs.replace(file.path, theirs)
    file.append(b"ours 2\nours 3\n")
    file.truncate(file.size() - 7)
    file.publish()
    assert list(AppendableFile(file.path).lines()) == [b"ours 1\n"] * (when == "between") + [b"ours 2\n"]
    file.truncate(0)
    assert fs.read(file.path) == theirs
    assert file.size() == 0


def test_an_append_that_fills_the_disk_leaves_no_half_and_the_file_stays_ours(tmp_path):
    file = AppendableFile(tmp_path / "log")
    real_open = Path.open
    file.append(b"one\n")

    def open_on_a_full_disk(path, mode="r", **options):
        stream = real_open(path, mode, **options)
        if mode == "ab":
            stream.write(b"tw")
            stream = mock.MagicMock(wraps=stream, **{"write.side_effect": OSError(errno.ENOSPC, "full")})
            stream.__enter__.return_value = stream
            stream.__exit__.return_value = False
        return stream

    with mock.patch.object(Path, "open", open_on_a_full_disk), pytest.raises(OSError, match="full"):
        file.append(b"two\n")
    file.append(b"two\n")
    assert file.path.read_bytes() == b"one\ntwo\n"


@pytest.mark.integration
@pytest.mark.parametrize("own_object", ["missing", "out of date", "theirs"])
def test_a_file_that_was_copied_from_a_bucket_to_a_disk_keeps_its_lines(s3, tmp_path, own_object):
    folder = fs.to_path(f"{s3.uri}/{uuid.uuid4().hex}")
    original = AppendableFile(folder / "log")
    original.append(b"one\n")
    if own_object == "out of date":
        original.publish()
    elif own_object == "theirs":
        fs.replace(original.path, b"theirs\n")
    original.append(b"two\n")
    for name in fs.sizes(folder):
        fs.replace(tmp_path / name, fs.read(folder / name))
    copy = AppendableFile(tmp_path / "log")
    assert list(copy.lines()) == [b"one\n", b"two\n"]
    assert appendable_file.sizes_as_read(tmp_path, fs.sizes(tmp_path)) == {"log": 8}
    copy.append(b"three\n")
    assert list(AppendableFile(copy.path).lines()) == [b"one\n", b"two\n", b"three\n"]
    assert copy.path.read_bytes() == (b"theirs\n" if own_object == "theirs" else b"one\ntwo\nthree\n")
