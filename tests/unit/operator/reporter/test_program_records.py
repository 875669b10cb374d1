"""What the reporter records of a program, and the plugin's queries about it, on a disk and in real object stores."""

import io
import json
import time

from nrl_api.protocol.events import AttemptEnded
from nrl_api.protocol.job_config import JobConfig
from nrl_api.storage import fs
from nrl_operator.reporter.attempts import AttemptTracker
from nrl_operator.transfer.queries import FindLines, ListFiles, ReadCurves, ReadTail
from nrl_pod.entrypoint.config import RunnerConfig
from tests.support.common import PROGRAM, spec


def begin(attempts, folder, directory, number):
    channel = folder / (job := f"a-attempt-{number}")
    paths = {"run_directory": str(directory.path), "channel": str(channel), "door": str(channel)}
    attempts.register(job, JobConfig(name="a", attempt=number, spec=spec(**PROGRAM), **paths))
    deadline = time.monotonic() + 120
    while attempts.summary(job).checkpoints is None:  # Until it has prepared the program.
        assert time.monotonic() < deadline
        time.sleep(0.05)
        attempts.catch_up()
    return RunnerConfig.load(channel / "plan.json")


def test_steps_logs_and_checkpoints_are_read_while_they_grow_and_are_complete_files_at_the_end(new_directory, tmp_path):
    directory = new_directory()
    attempts = AttemptTracker(tmp_path, tmp_path / "ray", io.BytesIO())
    begin(attempts, tmp_path, directory, 1)
    (logs := tmp_path / "ray/session_1/logs").mkdir(parents=True)
    (logs / "job-driver-a-attempt-1.log").write_text("one\ntwo\n")
    for step in (1, 2, 2):
        fs.replace(directory.path / f"ck-{step}/weights", b"a")
        report = {"step": step, "metrics": {"loss": step}, "checkpoint": str(directory.path / f"ck-{step}")}
        with (tmp_path / "a-attempt-1/progress.jsonl").open("a") as progress:
            print(json.dumps(report), file=progress)
        attempts.catch_up()
    assert ReadCurves().execute(directory.path).metrics.by_name["loss"].means == [1, 2]
    assert ReadTail(attempt=1, size=99).execute(directory.path).text == "one\ntwo\n"
    assert FindLines(first=1, last=1, role=None, tail=1, seconds=600).execute(directory.path).offset == 4
    sizes = ListFiles().execute(directory.path / "logs").sizes
    assert sorted(sizes) == ["attempt-1.log", "attempt-1.times"]
    assert sizes["attempt-1.log"] == 8

    attempts.channel("a-attempt-1").send(AttemptEnded(outcome="Stopped", message="Stopped"))
    attempts.catch_up(final=True)
    assert fs.read(directory.log(1)) == b"one\ntwo\n"
    assert fs.read(directory.metrics_file) == b'{"loss": 1.0, "step": 1}\n{"loss": 2.0, "step": 2}\n'
    fs.remove(directory.path / "ck-2")
    assert begin(attempts, tmp_path, directory, 2).checkpoints == [str(directory.path / "ck-1")]
