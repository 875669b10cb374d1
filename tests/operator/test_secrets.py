import io
import json
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from nrl_api.events import Ended, Summary
from nrl_api.masking import FOLDER, PREFIX, Mask
from nrl_api.status import Checkpoint
from nrl_operator.logs import Echo
from nrl_operator.manifests import objects
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.reporter.log_copy import LogCopy
from tests.support import spec

SECRET, OVERLAPPING = b"hf_abcabcab", b"cabcab-2nd"


@given(st.lists(st.sampled_from([SECRET, OVERLAPPING, b"-2nd", b"hf_abc", b"\n", b"word "])), st.randoms())
def test_no_split_of_the_writes_and_no_restart_lets_a_secret_through(pieces, dice):
    text, mask, echo = b"".join(pieces), Mask([SECRET, OVERLAPPING]), io.BytesIO()
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "source"), Path(folder, "target")
        copy = LogCopy(source, target, Echo(echo), mask)
        for end in sorted(dice.choices(range(len(text) + 1), k=6)):
            source.write_bytes(text[:end])
            copy = dice.choice([copy, LogCopy(source, target, Echo(echo), mask)])
            copy.catch_up()
        source.write_bytes(text + b"hf_")
        copy.catch_up(now=True)
        saved = target.read_bytes()
    assert saved == echo.getvalue() == mask.data(text) + b"hf_"
    assert len(saved) == len(text) + 3
    assert not any(value in each for value in (SECRET, OVERLAPPING) for each in (saved, "".join(copy.tail()).encode()))


def test_values_come_from_variables_and_files_line_by_line(tmp_path, monkeypatch):
    monkeypatch.setenv(f"{PREFIX}0", 'pass"word"')
    monkeypatch.setenv(f"{PREFIX}1_DEBUG", "true")
    (tmp_path / "0").mkdir()
    (tmp_path / "0/key").write_text("first-line\nsecond-line\n")
    mask = Mask.of_this_container(tmp_path)
    assert mask.text('true pass"word" pass\\"word\\" second-line é') == f"true {'*' * 10} {'*' * 12} {'*' * 11} é"


def test_a_value_that_was_cut_short_is_blanked_too():
    assert Mask([SECRET]).text("a hf_abcabc… b hf_… c hf_abcab") == f"a {'*' * 9}… b hf_… c {'*' * 8}"


def test_a_summary_keeps_its_paths():
    word = SECRET.decode()
    ended = Ended(outcome="Failed", message=word, last_lines=[word], problems=[word])
    summary = Summary(
        message=word, concerns={"SaveFailed": word}, ended=ended, checkpoints=[Checkpoint(step=1, path=word)]
    )
    masked = Mask([SECRET]).summary(summary)
    assert (json.dumps(masked.document()).count(word), masked.checkpoints[0].path) == (1, word)


def test_the_reporter_and_the_preflight_are_shown_every_secret_of_the_run():
    run = spec(
        env=[
            {"name": "A", "valueFrom": {"secretKeyRef": {"name": "one", "key": "k"}}},
            {"name": "HF_TOKEN", "value": "in-plain"},
            {"name": "MODE", "value": "no-secret"},
        ],
        envFrom=[{"secretRef": {"name": "two"}}, {"configMapRef": {"name": "no-secret"}}],
        mounts=[{"mountPath": "/keys", "name": "three", "secret": {"secretName": "three"}}],
        storage={"claimName": None, "uri": "s3://bucket", "secretName": "four"},
    )
    owner = Owner("ns", "run", "uid")
    head = objects.ray_cluster(owner, run, Site(), 1, "token")["spec"]["headGroupSpec"]["template"]
    for container in (
        head["spec"]["containers"][1],
        *objects.preflight_pod(owner, run, Site(), 1)["spec"]["containers"],
    ):
        items = (each for field in ("env", "envFrom", "volumeMounts") for each in container[field])
        shown = " ".join(text for text in map(json.dumps, items) if PREFIX in text or FOLDER in text)
        assert all(word in shown for word in ('"one"', "in-plain", '"two"', "three", '"four"'))
        assert ("no-secret" in shown, "run-token" in shown) == (False, container["name"] == "reporter")
