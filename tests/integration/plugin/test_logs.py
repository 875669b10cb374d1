"""`logs`. kubectl is a stand-in; the files and the pod's side are real."""

import copy
import io
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubectl_nrl.options import parse_duration
from kubectl_nrl.storage.log_reader import LogReader
from nrl_api.redaction.masking import Mask
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.logs import LogForwarder
from nrl_operator.reporter.log_copy import LogCopy
from nrl_operator.transfer import log_index
from nrl_operator.transfer.queries import FindLines
from tests.support.bad_specs.sites import SANDBOX
from tests.support.common import PROGRAM
from tests.support.plugin.stored_runs import StandIn, attempt

LINES = {
    "Step 1/4 é": "head",
    "": "head",
    "a reply said (Rank pid=1) this": "head",
    "(Rank pid=7, ip=10.0.0.1) learning": "trainer",
    "(Replica pid=8) (EngineCore pid=9) ready": "rollout",
    "(Worker[rank=0] pid=3) other": None,
}


class SmallReads:
    READ_BYTES = 7

    def read(self, run, path, offset):
        return Path(path).read_bytes()[offset : offset + self.READ_BYTES]


@given(
    st.lists(st.lists(st.sampled_from(list(LINES)), max_size=5), min_size=1, max_size=3),
    st.sampled_from([None, "head", "trainer", "rollout"]),
    st.none() | st.integers(1, 8),
    st.integers(1, 60),
    st.booleans(),
)
def test_the_tail_of_a_role_is_the_same_however_the_logs_are_cut(logs, role, tail, block, broken_off):
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as out:
        for number, lines in enumerate(logs, 1):
            text = "".join(f"{line}\n" for line in lines)
            text = text[:-1] if broken_off and lines and lines[-1] else text
            fs.replace(RunDirectory(folder).log(number), text.encode())
        with mock.patch.object(log_index, "_BLOCK_BYTES", block):
            window = FindLines(first=1, last=len(logs), role=role, tail=tail, seconds=None).execute(Path(folder))
        reader = LogReader(SmallReads(), window.attempt, window.offset, role, complete_lines=True)
        reader.catch_up({"status": {"runDirectory": folder}}, len(logs), window.end)
        reader.flush()
    expected = [line for lines in logs for line in lines if role in (None, LINES[line])]
    assert out.getvalue().splitlines() == expected[-(tail or 99) :]


def test_since_goes_by_when_the_log_grew_also_over_a_restart(tmp_path, monkeypatch):
    source = tmp_path / "source"
    log = RunDirectory(tmp_path).log(1)

    def write_at(moment, data, copy):
        monkeypatch.setattr(time, "time", lambda: moment)
        fs.append(source, data)
        copy.catch_up()

    first, second = (LogCopy(source, log, LogForwarder(io.BytesIO()), Mask()) for _ in range(2))
    for moment, data in {1000: b"a\n", 1002: b"b\nc", 1100: b"c\nd\n"}.items():
        write_at(moment, data, first)
    write_at(1200, b"e\n", second)
    assert len(log_index.index_of(log).read_text().splitlines()) == 3

    def since(moment):
        return log.read_text()[log_index.offset_at(log, log.stat().st_size, moment) :].split()

    assert list(map(since, (1001, 1050, 1150, 1300))) == [["a", "b", "cc", "d", "e"], ["cc", "d", "e"], ["e"], []]


@pytest.mark.parametrize(("text", "seconds"), [("5s", 5), ("1h30m", 5400), ("1.5m", 90), ("500ms", 0.5), ("0", None)])
def test_durations_are_kubectls(text, seconds):
    assert parse_duration(text, "--since") == seconds


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "one\n(Rank pid=1) a\n(Rank pid=1) é\ntwo\n(Rank pid=2) b\nend"),
        (["--role=trainer"], "(Rank pid=1) a\n(Rank pid=1) é\n(Rank pid=2) b\n"),
        (["--role=head", "--tail=0"], "two\nend\n"),
        (["--attempt=1", "--tail=1"], "(Rank pid=1) é\ntwo\n"),
        (["--since=1m"], "(Rank pid=1) é\ntwo\n(Rank pid=2) b\nend"),
    ],
)
def test_following_loses_and_repeats_nothing(tmp_path, monkeypatch, nrl, flags, expected):
    cluster = StandIn(tmp_path, monkeypatch)
    directory = cluster.run(phase="Running", attempts=[attempt(1, None)])
    fs.replace(directory.log(1), b"one\n(Rank pid=1) a\n(Ra")
    fs.replace(log_index.index_of(directory.log(1)), b"5.0 0\n")
    ended = copy.deepcopy(cluster["rlrun"])
    ended[0]["status"] |= {"phase": "Succeeded", "attempts": [attempt(1), attempt(2)]}
    first = str(directory.log(1))
    second = str(directory.log(2))
    last = {"runs": ended, "append": {first: "\xa9\ntwo\n", second: "(Rank pid=2) b\nend"}}
    cluster.set(later=[{}, {"append": {first: "nk pid=1) \xc3"}}, last])
    assert nrl("logs", "demo", "-f", *flags) == (0, expected, "")


def test_what_cannot_be_shown_is_said(tmp_path, monkeypatch, nrl):
    cluster = StandIn(tmp_path, monkeypatch)
    cluster.run(spec=PROGRAM, attempts=[attempt(1), attempt(2)])
    assert "no attempt 3; its newest is 2" in nrl("logs", "demo", "--attempt=3")[2]
    assert "attempt 1 of demo has no log" in nrl("logs", "demo", "--attempt=1")[2]
    assert "have no roles" in nrl("logs", "demo", "--role=trainer")[2]
    for flag in ("--since=5", "--since=1d", "--since=-1s", "--role=all", "--tail=-2", "--attempt=0"):
        assert nrl("logs", "demo", flag)[0] == 2


@pytest.mark.slow
def test_a_services_output_comes_from_its_pods(tmp_path, monkeypatch, nrl):
    cluster = StandIn(tmp_path, monkeypatch)
    cluster.run(phase="Running", spec={"services": [SANDBOX]})
    assert "did you mean sandbox" in nrl("logs", "demo", "--service=sandbx")[2]
    assert "sandbox has no pod now" in nrl("logs", "demo", "--service=sandbox")[2]
    labels = {"nrl.dev/uid": cluster["rlrun"][0]["metadata"]["uid"], "nrl.dev/service": "sandbox"}
    cluster.set(pod=[{"metadata": {"name": "p", "namespace": "default", "labels": labels}}], logs="ran \x1b[2J")
    code, out, _ = nrl("logs", "demo", "--service=sandbox", "--tail=5")
    assert code == 0
    assert out.startswith("ran ")
    assert "\x1b" not in out
    assert {"logs", "--tail=5"} <= set(cluster["calls"][-1].split())
