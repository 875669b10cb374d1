import os
import time

from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import (
    AttemptEnded,
    AttemptSummary,
    CheckpointsUpdate,
    ProgressUpdate,
    SaveAnswered,
    StatusMessage,
    WarningRaised,
)
from nrl_api.status import MAX_CHECKPOINTS, Checkpoint, Progress, SaveAnswer


def test_events_add_up_to_a_summary(tmp_path):
    trainer = Channel(tmp_path, 1)
    watcher = Channel(tmp_path, 1)
    assert watcher.summary().message is None
    trainer.send(ProgressUpdate(progress=Progress(step=2, total_steps=5)))
    assert watcher.summary().message == "Training: 2 of 5 steps done"
    trainer.send(CheckpointsUpdate(checkpoints=[Checkpoint(step=step, path="p") for step in range(99, 0, -1)]))
    trainer.send(SaveAnswered(answer=SaveAnswer(request="a", step=2, error="full")))
    trainer.send(AttemptEnded(outcome="Failed", cause="Storage", message="no"))
    summary = watcher.summary()
    assert summary.progress.step == 2
    assert summary.ended.cause == "Storage"
    assert summary.message == "no"
    assert summary.checkpoints[0].step == 99
    assert len(summary.checkpoints) == MAX_CHECKPOINTS
    assert summary.save_answer.error == "full"
    assert Channel(tmp_path, 1).summary() == summary


def test_a_cleared_warning_differs_from_one_never_raised(tmp_path):
    channel = Channel(tmp_path, 1)
    channel.send(WarningRaised(concern="SaveFailed", message="full"))
    channel.send(WarningRaised(concern="GracePeriodShort", message="slow"))
    channel.send(WarningRaised(concern="SaveFailed"))
    assert channel.summary().concerns == {"SaveFailed": "", "GracePeriodShort": "slow"}


def test_half_a_line_waits_and_an_unknown_event_is_passed_over(tmp_path):
    watcher = Channel(tmp_path, 1)
    line = StatusMessage(message="hello").model_dump_json() + "\n"
    with (tmp_path / "events-1.jsonl").open("w", buffering=1) as file:
        file.write('{"kind": "new"}\n' + line[:9])
        assert watcher.summary().message is None
        file.write(line[9:])
        assert watcher.summary().message == "hello"


def test_nothing_of_one_attempt_reaches_the_next(tmp_path):
    first = Channel(tmp_path, 1)
    second = Channel(tmp_path, 2)
    first.send(AttemptEnded(outcome="Stopped", message="saved"))
    first.request_stop()
    first.request_save("a")
    first.heartbeat()
    os.utime(tmp_path / "pulse-1", (time.time() - 100,) * 2)
    assert first.stop_requested is True
    assert first.save_request == "a"
    assert first.silent_seconds() >= 100
    assert second.stop_requested is False
    assert second.save_request is None
    assert second.silent_seconds() == 0
    assert second.summary() == AttemptSummary()
    first.heartbeat()
    assert first.silent_seconds() < 100


def test_events_wait_while_the_disk_is_full(tmp_path):
    """/dev/full refuses each write as a full disk does."""
    channel = Channel(tmp_path, 1)
    channel.events_file.symlink_to("/dev/full")
    channel.send(WarningRaised(concern="SaveFailed", message="full"))
    channel.send(WarningRaised(concern="MonitorDown", message="away"))
    channel.events_file.unlink()
    channel.events_file.write_text('{"kind": "warn')
    channel.heartbeat()
    assert Channel(tmp_path, 1).summary().concerns == {"SaveFailed": "full", "MonitorDown": "away"}
