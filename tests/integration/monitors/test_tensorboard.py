"""Read back by TensorBoard's own reader."""

import pytest

from e2e.cluster.object_store import s3_server
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory
from tests.support.killed_writes import killed_at_rename
from tests.support.monitors.attempts import Attempt, job_config, passes, rewards
from tests.support.monitors.servers import tensorboard_curve, tensorboard_reader

BOARD = {"tensorboard": {}}


def test_a_resumed_run_has_each_step_once_with_the_values_that_stay(tmp_path):
    folder = tmp_path / "tensorboard/sums"
    assert Attempt(job_config(tmp_path, BOARD)).train(2).train(5, shift=100).close("Failed") == []
    times = [event.wall_time for event in tensorboard_reader(folder).Scalars("reward")]
    (file,) = folder.iterdir()
    file.write_bytes(file.read_bytes()[:-9])

    assert Attempt(job_config(tmp_path, BOARD, attempt=2), after=2).train(4).close() == []
    assert tensorboard_curve(folder, "reward") == rewards(4)
    assert tensorboard_curve(folder, "eval/test/pass@4") == passes(4)
    reader = tensorboard_reader(folder)
    assert [event.wall_time in times for event in reader.Scalars("reward")] == [True, True, False, False]
    text = reader.Tensors("spec")[0].tensor_proto.string_val[0].decode()
    assert "name: org/model" in text
    assert "hunter2" not in text


def test_the_next_attempt_removes_an_event_file_that_was_never_renamed(tmp_path):
    assert Attempt(job_config(tmp_path, BOARD)).train(1).close("Failed") == []
    folder = tmp_path / "tensorboard/sums"
    (file,) = folder.iterdir()
    with killed_at_rename():
        fs.replace(file, b"")
    assert Attempt(job_config(tmp_path, BOARD, attempt=2), after=1).train(2).close() == []
    assert len(list(folder.iterdir())) == 1


def test_the_event_files_of_a_users_own_writer_stay(tmp_path):
    users_file = tmp_path / "tensorboard/mine/events.out.tfevents.1700000000.laptop.123.0"
    users_file.parent.mkdir(parents=True)
    users_file.write_bytes(b"theirs")
    assert Attempt(job_config(tmp_path, BOARD)).train(1).close() == []
    assert users_file.read_bytes() == b"theirs"


def test_an_attempt_that_was_given_up_leaves_the_file_alone(tmp_path):
    RunDirectory(tmp_path).take_over(2)
    (warning,) = Attempt(job_config(tmp_path, BOARD)).train(1).close()
    assert "attempt 2 has taken over" in warning
    assert not (tmp_path / "tensorboard").exists()


@pytest.mark.slow
def test_in_an_object_store(tmp_path, monkeypatch):
    with s3_server() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        directory = f"s3://{server.bucket}/run"
        assert Attempt(job_config(directory, BOARD, "uid")).train(2).train(3, shift=100).close("Failed") == []
        assert Attempt(job_config(directory, BOARD, "uid", attempt=2), after=2).train(1200).close() == []
        folder = fs.to_path(directory) / "tensorboard/sums"
        try:
            sizes = fs.sizes(folder)
            for name in sizes:
                (tmp_path / name).write_bytes(fs.read(folder / name))
        finally:
            type(folder.fs).clear_instance_cache()  # Its client remembers this server's address.
    assert tensorboard_curve(tmp_path, "reward") == rewards(1200)
    assert len(sizes) > 1
    assert max(sizes.values()) < 2**17
