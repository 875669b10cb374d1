import io
import json
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nrl_api.protocol.events import AttemptEnded, AttemptSummary
from nrl_api.redaction.masking import FOLDER, PREFIX, Mask
from nrl_api.status import Checkpoint
from nrl_operator.logs import LogForwarder
from nrl_operator.reporter.log_copy import LogCopy
from tests.support.operator.site_pods import all_pods, containers

SECRET = b"hf_abcabcab"
OVERLAPPING = b"cabcab-2nd"


@given(st.lists(st.sampled_from([SECRET, OVERLAPPING, b"-2nd", b"hf_abc", b"\n", b"word "])), st.randoms())
def test_no_split_of_the_writes_and_no_restart_lets_a_secret_through(chunks, rng):
    text = b"".join(chunks)
    mask = Mask([SECRET, OVERLAPPING])
    echo = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source")
        target = Path(folder, "target")
        copy = LogCopy(source, target, LogForwarder(echo), mask)
        for end in sorted(rng.choices(range(len(text) + 1), k=6)):
            source.write_bytes(text[:end])
            copy = rng.choice([copy, LogCopy(source, target, LogForwarder(echo), mask)])
            copy.catch_up()
        source.write_bytes(text + b"hf_")
        copy.catch_up(final=True)
        saved = target.read_bytes()
    assert saved == echo.getvalue() == mask.data(text) + b"hf_"
    assert len(saved) == len(text) + 3
    assert not any(
        value in output for value in (SECRET, OVERLAPPING) for output in (saved, "".join(copy.tail()).encode())
    )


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
    ended = AttemptEnded(outcome="Failed", message=word, last_lines=[word], problems=[word])
    summary = AttemptSummary(
        message=word, concerns={"SaveFailed": word}, ended=ended, checkpoints=[Checkpoint(step=1, path=word)]
    )
    masked = summary.masked(Mask([SECRET]))
    assert json.dumps(masked.document()).count(word) == 1
    assert masked.checkpoints[0].path == word


def shown_to(container, pod):
    """Returns, as text, the variables and volumes that a container is given in order to mask them."""
    variables = [
        item for field in ("env", "envFrom") for item in container.get(field, ()) if PREFIX in json.dumps(item)
    ]
    mounted = [mount["name"] for mount in container["volumeMounts"] if mount["mountPath"].startswith(FOLDER)]
    return json.dumps([*variables, *(volume for volume in pod["spec"]["volumes"] if volume["name"] in mounted)])


def test_the_reporter_and_the_preflight_are_shown_every_secret_of_the_run():
    pods = all_pods(
        env=[
            {"name": "A", "valueFrom": {"secretKeyRef": {"name": "one", "key": "k"}}},
            {"name": "HF_TOKEN", "value": "in-plain"},
            {"name": "MODE", "value": "no-secret"},
        ],
        envFrom=[{"secretRef": {"name": "two"}}, {"configMapRef": {"name": "no-secret"}}],
        mounts=[{"mountPath": "/keys", "name": "three", "secret": {"secretName": "three"}}],
        storage={"claimName": None, "uri": "s3://bucket", "secretName": "four"},
    )
    for role, name in (("head", "reporter"), ("preflight", "ray")):
        shown = shown_to(containers(pods[role])[name], pods[role])
        assert [shown.count(word) for word in ('"one"', "in-plain", '"two"', '"three"', '"four"')] == [1] * 5
        assert "no-secret" not in shown
        assert ("run-token" in shown) == (name == "reporter")


def csi(driver, name):
    return {"name": name, "csi": {"driver": driver, "readOnly": True, "volumeAttributes": {"class": name}}}


KEYS = {
    "containers": [{"name": "ray", "envFrom": [{"secretRef": {"name": "from-env"}}]}],
    "initContainers": [{"name": "fetch", "image": "a", "env": [{"name": "API_KEY", "value": "from-init"}]}],
    "volumes": [
        {
            "name": "a",
            "projected": {"sources": [{"secret": {"name": "from-projected"}}, {"configMap": {"name": "plain"}}]},
        },
        csi("secrets-store.csi.k8s.io", "from-csi"),
        csi("gcsfuse.csi.storage.gke.io", "plain"),
    ],
}


@pytest.mark.parametrize("role", ["head", "trainer", "rewards"])
def test_the_reporter_is_shown_csi_and_projected_secrets_and_those_of_workers(role):
    head = all_pods(cluster={role: {"podTemplate": {"spec": KEYS}}})["head"]
    shown = shown_to(containers(head)["reporter"], head)
    assert [word for word in ("from-env", "from-init", "from-projected", "from-csi") if word not in shown] == []
    assert "plain" not in shown
    assert role == "head" or "from-" not in json.dumps(containers(head)["ray"])


def test_a_csi_volume_of_another_service_account_is_not_mounted_in_the_head():
    head = all_pods(cluster={"trainer": {"podTemplate": {"spec": KEYS | {"serviceAccountName": "other"}}}})["head"]
    assert "from-csi" not in json.dumps(head)


# Each is a public prefix, the secret, and what follows it. They are put together here so that no scanner finds one.
TOKENS = [
    ("hf_", "aB3" * 12, "'"),
    ("AKIA", "A1" * 8, ","),
    ("\x1b[1mghp_", "x9" * 18, ""),
    ("key=sk-", "proj-" + "Zz_" * 12, ""),
    ("eyJ", "hbGciOi" * 3 + ".eyJzdWIi.c2ln", '"'),
    ("Authorization: Bearer ", "q7" * 12, ""),
    ("https://ada:", "p4ss:word", "@example.com/repo"),
    ("https://a.example/blob?sv=1&sig=", "Ab%2F" * 6, "&se=1"),
    ("-----BEGIN RSA PRIVATE KEY-----\n", "\n".join(["MIIE" * 16] * 3), "\n-----END RSA PRIVATE KEY-----"),
]


@given(st.lists(st.sampled_from(TOKENS), min_size=1, max_size=4), st.randoms())
def test_a_token_is_blanked_by_its_form_however_the_writes_are_split(tokens, rng):
    text = "".join(f"{prefix}{secret}{rest} ok\n" for prefix, secret, rest in tokens).encode()
    expected = "".join(f"{prefix}{re.sub('.', '*', secret)}{rest} ok\n" for prefix, secret, rest in tokens)
    assert Mask().text(text.decode()) == expected
    mask = Mask()
    shown = b""
    for end in [*sorted(rng.choices(range(len(text)), k=8)), len(text)]:
        shown += mask.data(text[:end])[len(shown) : end - mask.undecided(text[:end])]
    assert shown.decode() == expected


@pytest.mark.parametrize(
    "line",
    [
        "eos_token=<|im_end|> pad_token: <|endoftext|>",
        "/workspace/runs/task-with-a-very-long-name-1a2b3c4d",
        "hf_hub_download failed at http://head:8265/api/jobs for ada@example.com",
        "The bearer of the message has 3 apples",
    ],
)
def test_an_ordinary_line_is_left_alone(line):
    assert Mask().text(line) == line
