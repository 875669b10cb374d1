"""Each test runs on a disk and on a real S3 server."""

import json
import time
from contextlib import suppress
from unittest import mock

import pytest

from nrl_api.errors import UserError
from nrl_api.spec.recovery import Checkpoints
from nrl_api.storage import appendable_file, fs
from nrl_api.storage.appendable_file import AppendableFile
from nrl_api.storage.ownership import TAIL_BYTES, ForeignFileError
from nrl_api.storage.records import RunRecord
from nrl_api.storage.run_directory import RunDirectory, Superseded
from tests.support.killed_writes import killed_at_rename
from tests.unit.api.storage.test_checkpoints import save, saved

RECORD = RunRecord(format_version=1, name="a", uid="1", spec={}, versions={}, fingerprints={})


@pytest.fixture
def directory(new_directory):
    directory = new_directory()
    directory.write_record(RECORD)
    return directory


def export(directory, step, attempt=1, meanwhile=lambda: None):
    with directory.new_model(step, attempt, [f"weights-{step}"]) as folder:
        (folder / f"weights-{step}").write_text("12345")
        meanwhile()


def files(directory):
    return sorted(appendable_file.sizes_as_read(directory.path, fs.sizes(directory.path)))


@pytest.mark.integration
def test_a_store_that_does_not_answer_gives_only_os_errors(s3):
    from botocore.exceptions import EndpointConnectionError

    directory = RunDirectory(f"s3://{s3.bucket}/away")
    calls = (directory.record, directory.metrics, directory.checkpoints.complete, directory.clear_unfinished)
    with mock.patch.object(directory.path.fs, "_call_s3", side_effect=EndpointConnectionError(endpoint_url="")):
        for call in (*calls, lambda: directory.take_over(1), lambda: directory.add_metrics({})):
            with pytest.raises(ConnectionError):
                call()


def test_rewinding_forgets_later_steps_and_a_torn_line(directory):
    for step in (1, 2, 10):
        directory.add_metrics({"step": step, "loss": 0.5})
        directory.write_samples(step, [{"completion": "a"}])
    AppendableFile(directory.metrics_file).append(b'{"step": 11, "lo')
    directory.rewind(2)
    directory.add_metrics({"step": 3, "loss": 0.25})
    assert [(row["step"], row["loss"]) for row in directory.metrics()] == [(1, 0.5), (2, 0.5), (3, 0.25)]
    assert files(directory) == ["metrics.jsonl", "run.yaml", "samples/step-1.jsonl", "samples/step-2.jsonl"]


def test_rewinding_leaves_files_that_only_have_our_names(directory):
    theirs = {"samples/step-9.jsonl": b"mine\n", "evaluations.jsonl": b'{"step": 9}\n'}
    for name, data in theirs.items():
        fs.replace(directory.path / name, data)
    directory.rewind(0)
    assert {name: fs.read(directory.path / name) for name in theirs} == theirs
    assert directory.evaluations() == []


def test_metrics_that_a_user_has_mended_stay_in_their_place(tmp_path):
    directory = RunDirectory(tmp_path)
    directory.add_metrics({"step": 1, "loss": 100}, {"step": 2})
    directory.metrics_file.write_text('{"step": 1}\n{"step": 2}\n')
    directory.rewind(1)
    directory.add_metrics({"step": 2, "loss": 1})
    assert directory.metrics_file.read_text() == '{"step": 1}\n{"step": 2, "loss": 1}\n'


def test_a_directory_from_before_receipts_is_taken_over_with_only_what_nrl_wrote(new_directory):
    directory = new_directory()
    rows = b'{"step": 1}\n{"step": 2}\n{"step": 3}\n'
    written = {"run.yaml": json.dumps(RECORD.document()).encode(), "attempt": b"1\n", "metrics.jsonl": rows}
    ours = ["samples/step-2.jsonl", "samples/step-3.jsonl", "checkpoints/step-2/__0_0.distcp"]
    for name, data in (
        written | dict.fromkeys([*ours, "samples/step-9.jsonl", "checkpoints/step-2/notes"], b"a")
    ).items():
        fs.replace(directory.path / name, data)
    assert len(directory.metrics()) == 3
    directory.take_over(2)
    directory.rewind(2)
    directory.add_metrics({"step": 3, "loss": 1})
    directory.publish_rows()
    directory.owned.remove_folder(directory.checkpoints.folder(2))
    assert fs.read(directory.metrics_file) == rows.replace(b"3}", b'3, "loss": 1}')
    assert fs.read(directory.path / "attempt") == b"2\n"
    assert set(files(directory)) - set(written) == {
        "samples/step-2.jsonl",
        "samples/step-9.jsonl",
        "checkpoints/step-2/notes",
    }


def test_a_folder_that_was_emptied_but_for_hidden_names_takes_a_new_run(directory):
    directory.take_over(3)
    directory.add_metrics({"step": 1})
    for name in set(fs.names(directory.path)) - {".nrl"}:
        fs.remove(directory.path / name)
    directory.require_owner("b", None)
    directory.take_over(directory.next_attempt())
    assert directory.next_attempt() == 2
    assert directory.metrics() == []


def test_a_run_that_has_no_step_yet_can_be_rewound(directory):
    directory.rewind(0)
    directory.add_metrics({"step": 1})
    assert directory.metrics() == [{"step": 1}]


def test_a_spoilt_line_of_metrics_is_named(directory):
    fs.replace(directory.path / "metrics.jsonl", b'{"step": 1}\n<<<<\n')
    with pytest.raises(UserError, match=r"metrics\.jsonl:2: "):
        directory.metrics()


@pytest.mark.parametrize(("name", "uid"), [("a", "2"), ("a", None), ("b", "1")])
def test_it_belongs_to_one_run(directory, name, uid):
    directory.require_owner("a", "1")
    with pytest.raises(UserError, match="belongs to the run a"):
        directory.require_owner(name, uid)


def test_a_folder_of_other_files_is_refused_but_not_an_early_attempts(new_directory):
    directory = new_directory()
    directory.require_owner("a", None)
    directory.take_over(1)
    AppendableFile(directory.log(1)).append(b"line\n")
    directory.require_owner("a", None)
    fs.replace(directory.model / "weights", b"theirs")
    with pytest.raises(UserError, match=r"no run\.yaml"):
        directory.require_owner("a", None)


def test_a_newer_format_is_refused_and_not_taken_for_damage(directory):
    directory.write_record(RECORD.model_copy(update={"format_version": 2}))
    with pytest.raises(UserError, match="upgrade nrl"):
        directory.record()
    fs.remove(directory.path / ".nrl")
    fs.replace(directory.path / "run.yaml", b"{")
    with pytest.raises(UserError, match="damaged"):
        directory.record()


def test_a_later_attempt_fences_off_the_earlier_ones(directory):
    successor = RunDirectory(str(directory.path))
    directory.take_over(9)
    directory.require_not_superseded(9)
    successor.take_over(10)
    for write in (directory.require_not_superseded, directory.take_over):
        with pytest.raises(Superseded, match="attempt 10"):
            write(9)
    successor.require_not_superseded(10)


def test_the_next_attempt_follows_both_the_fence_and_the_logs(directory):
    assert directory.next_attempt() == 1
    directory.take_over(3)
    assert directory.next_attempt() == 4
    fs.replace(directory.log(10), b"line\n")
    fs.replace(directory.stacks(99), b"line\n")
    assert directory.next_attempt() == 11


def test_a_new_model_leaves_nothing_of_the_old(directory):
    assert directory.exported_step() is None
    export(directory, 4)
    export(directory, 8)
    assert directory.exported_step() == 8
    assert files(directory) == ["model/weights-8", "run.yaml"]


def test_a_failed_export_does_not_count(directory):
    def fail():
        raise OSError("full")

    export(directory, 4)
    with pytest.raises(OSError, match="full"):
        export(directory, 8, meanwhile=fail)
    # An object store cannot rename, so there the old model has to go first.
    left = (4, ["model/weights-4", "run.yaml"]) if fs.on_disk(directory.path) else (None, ["run.yaml"])
    assert (directory.exported_step(), files(directory)) == left


def test_an_export_that_is_overtaken_does_not_count(directory):
    with pytest.raises(Superseded):
        export(directory, 4, meanwhile=lambda: directory.take_over(2))
    assert directory.exported_step() is None


def test_what_was_on_its_way_is_cleared_away(directory):
    export(directory, 4)
    directory.owned.claim(directory.sync, ["step-*"])
    fs.replace(directory.sync / "step-1-bucket-0.safetensors", b"12")
    fs.replace(directory.checkpoints.begin(5, 1) / "__0_0.distcp", b"12")
    if fs.on_disk(directory.path):
        with pytest.raises(Superseded):
            export(directory, 8, meanwhile=lambda: directory.take_over(2))
        assert "model.1.partial/weights-8" in files(directory)
    directory.clear_unfinished()
    assert [name for name in files(directory) if name != "attempt"] == ["model/weights-4", "run.yaml"]


# Each with the number of renames that it takes.
WRITES = {
    "record": (lambda directory: directory.write_record(RECORD), 5),
    "metrics": (lambda directory: directory.add_metrics({"step": 1}), 1),
    "samples": (lambda directory: directory.write_samples(1, [{}]), 3),
    "checkpoint": (lambda directory: directory.checkpoints.begin(5, 1), 1),
    "log": (lambda directory: AppendableFile(directory.log(1)).append(b"a line\n"), 1),
    "stacks": (lambda directory: directory.write_beside_log(directory.stacks(1), b"stacks"), 3),
    "packages": (lambda directory: fs.replace(directory.code / "packages-0123.tar.gz", b"12"), 1),
    "trace": (lambda directory: fs.replace(directory.traces(3) / "rank-0.json.gz", b"12"), 1),
}


def temporary_files(directory):
    return [name for name in fs.sizes(directory.path) if name.endswith((".partial", ".draft"))]


@pytest.mark.parametrize(
    ("name", "rename"), [(name, rename) for name, (_, renames) in WRITES.items() for rename in range(1, renames + 1)]
)
def test_the_next_attempt_removes_what_a_killed_write_has_left(tmp_path, name, rename):
    directory = RunDirectory(tmp_path)
    directory.take_over(1)
    directory.write_record(RECORD)
    write, _ = WRITES[name]
    with killed_at_rename(rename):
        write(directory)
    assert temporary_files(directory)

    directory.take_over(3)
    assert temporary_files(directory) == []
    assert directory.record() == RECORD


def test_taking_over_leaves_the_writes_of_others_alone(tmp_path):
    directory = RunDirectory(tmp_path)
    directory.write_record(RECORD)
    save(directory.checkpoints, 1)
    writes = [
        lambda: AppendableFile(directory.log(10)).append(b"a line\n"),
        lambda: directory.checkpoints.hold("1", None),
        lambda: fs.replace(directory.code / "project/data.tar.gz", b"theirs"),
        lambda: fs.replace(directory.path / "notes.txt", b"theirs"),
    ]
    for write in writes:
        with killed_at_rename():
            write()

    directory.take_over(10)
    assert len(temporary_files(directory)) == len(writes)


def test_files_of_others_outlast_exports_and_clearing(directory):
    theirs = ["model.1.partial/notes", "model/README.md", "model/gguf/model.gguf", "sync/notes"]
    export(directory, 4)
    for name in theirs:
        fs.replace(directory.path / name, b"theirs")
    directory.clear_unfinished()
    export(directory, 8)
    assert directory.exported_step() == 8
    assert files(directory) == sorted([*theirs, "model/weights-8", "run.yaml"])


def test_an_export_does_not_overwrite_a_file_that_the_user_has_edited(directory):
    export(directory, 4)
    fs.replace(directory.model / "weights-4", b"edited")
    with pytest.raises(ForeignFileError, match="model/weights-4 was not written by nrl, or was changed since"):
        export(directory, 4)
    assert fs.read(directory.model / "weights-4") == b"edited"
    assert directory.exported_step() == 4


def visible_files(directory):
    names = (name for name in fs.sizes(directory.path) if not name.startswith(".nrl/"))
    return {name: fs.read(directory.path / name) for name in names}


def restore(directory, backup):
    """As `rm -r run/*; cp -r backup/* run` does, which leaves `.nrl/` as it is."""
    for name in set(fs.names(directory.path)) - {".nrl"}:
        fs.remove(directory.path / name)
    for name, data in backup.items():
        fs.replace(directory.path / name, data)


def train(directory, attempt, step):
    directory.take_over(attempt)
    directory.write_record(directory.record().model_copy(update={"versions": {"attempt": str(attempt)}}))
    directory.rewind(step - 1)
    directory.add_metrics({"step": step, "attempt": attempt})
    save(directory.checkpoints, step)
    directory.checkpoints.prune(Checkpoints(keep=1))
    directory.publish_rows()


def export_weights(directory, step, weights):
    with directory.new_model(step, 9, []) as folder:
        fs.replace(folder / "model.safetensors", weights)


@pytest.mark.parametrize("exports_again", [True, False])
def test_a_directory_that_was_restored_without_its_hidden_files_goes_on_from_there(directory, exports_again):
    train(directory, 1, step=1)
    export_weights(directory, 1, b"first")
    backup = visible_files(directory)
    train(directory, 2, step=2)
    if exports_again:
        export_weights(directory, 2, b"second")
    restore(directory, backup)
    assert directory.record().versions == {"attempt": "1"}
    assert directory.exported_step() == 1
    train(directory, 3, step=2)
    export_weights(directory, 2, b"third")
    assert saved(directory.checkpoints) == [2]
    assert directory.metrics() == [{"step": 1, "attempt": 1}, {"step": 2, "attempt": 3}]


def test_what_an_attempt_without_receipts_wrote_after_one_with_them_counts(directory):
    train(directory, 1, step=1)
    rows = fs.read(directory.metrics_file) + b'{"step": 2}\n'
    record = json.dumps(RECORD.document() | {"exportedStep": 2}).encode()
    written = {"run.yaml": record, "attempt": b"3\n", "metrics.jsonl": rows, "model/model.safetensors": b"old"}
    for name, data in written.items():
        fs.replace(directory.path / name, data)
    assert directory.exported_step() == 2
    with pytest.raises(Superseded):
        directory.take_over(2)
    train(directory, 4, step=3)
    export_weights(directory, 3, b"new")
    assert [row["step"] for row in directory.metrics()] == [1, 2, 3]
    assert fs.read(directory.path / "attempt") == b"4\n"


def test_an_edit_of_the_record_loses_no_rows_that_only_nrls_copy_has(directory):
    train(directory, 1, step=1)
    fs.replace(directory.evaluations_file, b"mine\n")
    directory.write_evaluations([{"step": 1}])
    directory.add_metrics({"step": 2})
    fs.replace(directory.path / "run.yaml", fs.read(directory.path / "run.yaml") + b"# A note.\n")
    directory.take_over(2)
    directory.publish_rows()
    assert [row["step"] for row in directory.metrics()] == [1, 2]
    assert directory.evaluations() == [{"step": 1}]
    assert fs.read(directory.evaluations_file) == b"mine\n"


@pytest.mark.parametrize(("spec", "name"), [({"entrypoint": ["python"]}, "a"), ({}, "another")])
def test_neither_a_program_nor_another_runs_record_replaces_the_record(directory, spec, name):
    directory.write_record(record := RECORD.model_copy(update={"spec": spec}))
    fs.replace(directory.path / "run.yaml", json.dumps(RECORD.document() | {"name": name}).encode())
    directory.take_over(1)
    assert directory.record() == record


def test_an_edit_of_the_record_during_an_attempt_does_not_hide_its_export(directory):
    directory.take_over(1)
    fs.replace(directory.path / "run.yaml", fs.read(directory.path / "run.yaml") + b"# A note.\n")
    export(directory, 4)
    assert directory.exported_step() == 4


@pytest.mark.parametrize("exported_step", [None, 4])
def test_a_model_from_before_receipts_is_nrls_only_if_the_record_names_its_step(new_directory, exported_step):
    directory = new_directory()
    record = RECORD.model_copy(update={"exported_step": exported_step})
    fs.replace(directory.path / "run.yaml", json.dumps(record.document()).encode())
    fs.replace(weights := directory.model / "model.safetensors", b"before")
    directory.take_over(2)
    with suppress(ForeignFileError):
        export_weights(directory, 8, b"after")
    assert fs.read(weights) == (b"after" if exported_step else b"before")


@pytest.mark.integration
def test_an_edit_before_the_end_of_the_weights_is_seen_and_a_copy_is_no_edit(directory, new_directory):
    weights = bytes(2 * TAIL_BYTES)
    directory.take_over(1)
    export_weights(directory, 4, weights)
    time.sleep(1.1)  # Times count in whole seconds.
    copy = new_directory()
    for name in fs.sizes(directory.path):
        fs.replace(copy.path / name, fs.read(directory.path / name))
    copy.take_over(2)
    export_weights(copy, 8, weights)
    assert copy.exported_step() == 8

    fs.replace(directory.model / "model.safetensors", edited := b"1" + weights[1:])
    for attempt in (2, 3):
        directory.take_over(attempt)
        with pytest.raises(ForeignFileError):
            export_weights(directory, 8, weights)
    assert fs.read(directory.model / "model.safetensors") == edited


@pytest.mark.integration
def test_a_backup_of_the_same_state_can_be_restored_over_an_export(directory):
    directory.take_over(1)
    export_weights(directory, 4, bytes(2 * TAIL_BYTES))
    time.sleep(1.1)  # Times count in whole seconds.
    restore(directory, visible_files(directory))
    directory.take_over(2)
    export_weights(directory, 8, b"new")
    assert directory.exported_step() == 8
