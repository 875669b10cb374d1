"""`report`. kubectl is a stand-in; the files and the pod's side are real."""

import json
import zipfile

import pytest
import yaml

from kubectl_nrl.debug import bug_report
from kubectl_nrl.debug.redaction import Redactor
from nrl_api.storage import fs
from tests.support.common import PROGRAM
from tests.support.plugin.stored_runs import StandIn


@pytest.mark.parametrize(
    "text",
    [
        "git clone https://me:hunter2@example.com/x",
        "https://hunter2@example.com",
        "redis://:hunter2/+@example.com",
        "WANDB_API_KEY=hunter2",
        "{'password': 'a hunter2'}",
        '{\\"apiKey\\": \\"a hunter2\\"}',
        "token=\x1b[1mhunter2",
        "run --hf-token hunter2",
        "['--api-key', 'hunter2']",
        "run --key hunter2",
        "Authorization: Basic hunter2",
        "Bearer hunter2hunter2",
        "https://example.com/?a=1&X-Amz-Signature=hunter2",
        *(f"{prefix}hunter2{'a' * 30}" for prefix in ("hf_", "ghp_", "sk-proj-", "eyJabcdefghij.abcdefghij.")),
        "-----BEGIN RSA PRIVATE" + " KEY-----\n(Rank pid=1) hunter2\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_secret_in_a_log_goes(text):
    redacted = Redactor({}).text(f"before {text} after")
    assert "hunter2" not in redacted
    assert redacted[:7] == "before "
    assert redacted[-6:] == " after"


def test_what_helps_to_find_a_bug_stays():
    log = "Step 1/4: reward 0.5, max_tokens=8, tokenizer: fast, see https://example.com:80/a\nKeyError: 'answer'"
    pod = {"secretKeyRef": {"name": "keys", "key": "token"}, "topologyKey": "zone", "args": ["--max-tokens", "8", log]}
    assert Redactor(pod).document(pod) == pod


def test_a_report_has_every_part_and_no_secret(tmp_path, monkeypatch, nrl):
    monkeypatch.setattr(bug_report, "_MAX_FILE_BYTES", 500)
    cluster = StandIn(tmp_path, monkeypatch)
    command = ["train", "--password", "hunter2 b", "+logger.wandb.api_key=hunter2-c", "--steps", "3"]
    spec = PROGRAM | {"entrypoint": command, "env": [{"name": "PLAIN", "value": 'hunter2"a'}]}
    directory = cluster.run(spec=spec, message="it failed with hunter2-c")
    (run,) = cluster["rlrun"]
    earlier = json.dumps({"spec": {"env": [{"name": "OLD", "value": "hunter2"}], "entrypoint": ["--token", "hunter2"]}})
    run["metadata"]["annotations"] = {"kubectl.kubernetes.io/last-applied-configuration": earlier}
    cluster.head(run["metadata"]["uid"], annotations={"nrl.dev/assignment": json.dumps({"spec": run["spec"]})})
    events = [
        {"metadata": {"name": name, "namespace": "default"}, "involvedObject": {"name": name}}
        for name in ("demo-trainer-worker-abcde", "demo-2-head-abcde")
    ]
    cluster.set(rlrun=[run], event=events, forbidden=["rayclusters"], logs="started with hunter2 b")
    fs.replace(directory.log(1), b"x" * 600 + b'\nit is hunter2"a or "hunter2\\"a"\nthe end\n')
    directory.add_metrics({"step": 1})

    code, out, err = nrl("report", "demo")
    assert code == 0
    assert out == "demo-report.zip\n"
    assert "Incomplete: raycluster.yaml" in err
    with zipfile.ZipFile("demo-report.zip") as archive:
        files = {name: archive.read(name).decode() for name in archive.namelist()}
    assert set(files) == {
        "rlrun.yaml",
        "versions.yaml",
        "pods.yaml",
        "pods/demo-head-x.log",
        "events.yaml",
        "logs/attempt-1.log",
        "metrics.jsonl",
        "run.yaml",
        "gaps.txt",
    }
    assert [name for name, text in files.items() if "hunter2" in text] == []
    assert yaml.safe_load(files["rlrun.yaml"])["spec"]["entrypoint"] == [
        "train",
        "--password",
        "[redacted]",
        "+logger.wandb.api_key=[redacted]",
        "--steps",
        "3",
    ]
    assert files["logs/attempt-1.log"] == 'it is [redacted] or "[redacted]"\nthe end\n'
    assert [event["metadata"]["name"] for event in yaml.safe_load(files["events.yaml"])["items"]] == [
        "demo-trainer-worker-abcde"
    ]
    assert not any("secret" in call.lower() for call in cluster["calls"])
    assert "demo-report.zip exists" in nrl("report", "demo")[2]

    cluster.set(forbidden=["exec", "pods", "events", "version"])
    assert nrl("report", "demo", "-o", "less.zip")[0] == 0
    with zipfile.ZipFile("less.zip") as archive:
        assert len(archive.read("gaps.txt").splitlines()) == 4


def test_a_secret_goes_from_a_list_too():
    key = ["-----BEGIN PRIVATE " + "KEY-----", "hunter2", "-----END PRIVATE " + "KEY-----"]
    document = {"tail": key, "api_key": ["hunter2"], "message": 'run ["--token","hunter2"]'}
    assert "hunter2" not in str(Redactor({}).document(document))
