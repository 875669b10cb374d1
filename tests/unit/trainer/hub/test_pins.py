"""All that a run takes from the hub stays at the commits of its first attempt. The hub is a stand-in on loopback."""

import pytest
from huggingface_hub import constants

from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.storage.checkpoints import StoredCheckpoint
from nrl_api.storage.records import CheckpointManifest
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.resuming import resume_points, run_record
from tests.support.common import tiny_model
from tests.support.trainer.checking import checked_inputs, refused

ROWS = {"path": "org/sums"}
EVERYTHING = {
    "model": {"name": "org/tiny"},
    "algorithm": {"name": "ppo", "critic": {"model": "org/critic"}},
    "data": {"train": ROWS, "eval": [{"path": "org/held"}]},
    "auxiliaryModels": [{"name": "judge", "model": "org/judge", "engine": "transformers", "maxNewTokens": 4}],
    "rewards": [{"name": "judge", "prompt": "{reply}"}],
}
SIMPLE = {"model": {"name": "org/tiny"}, "data": {"train": ROWS}, "rewards": [{"name": "exact"}]}


def begin(folder, **changes):
    """Leaves the records of an attempt that has begun."""
    inputs = checked_inputs(folder, **changes)
    directory = RunDirectory(folder)
    folders = dict.fromkeys(("run_directory", "channel", "door"), str(folder))
    job_config = TrainingJobConfig(name="demo", uid="u1", attempt=directory.next_attempt(), spec=inputs.spec, **folders)
    record = run_record.claim_directory(directory, job_config, inputs.fingerprints)
    run_record.pin_commits(directory, inputs.hub_commits)
    run_record.record_start(directory, record, job_config, 0, None)
    return inputs


def with_checkpoint(monkeypatch, folder, inputs, **fields):
    """A stand-in for a checkpoint of `inputs`, which is only its manifest."""
    manifest = CheckpointManifest(
        step=1, cursor=0, identity=inputs.identity(0), model_commit=inputs.model.commit, **fields
    )
    monkeypatch.setattr(
        resume_points, "candidates", lambda *_: iter([resume_points.ResumePoint(StoredCheckpoint(folder, manifest))])
    )


def push_everything(hub, folder, version):
    tiny_model(folder, initializer_range=version / 10)
    commits = {
        f"models/org/{name}": hub.push_folder(f"models/org/{name}", folder) for name in ("tiny", "critic", "judge")
    }
    return commits | {f"datasets/org/{name}": hub.push_rows(f"org/{name}", 5 + version) for name in ("sums", "held")}


@pytest.mark.integration
def test_a_later_attempt_on_a_new_pod_gets_the_same_commits_of_everything(hub, tmp_path, monkeypatch):
    commits = push_everything(hub, tmp_path / "model", 1)
    first = begin(tmp_path / "run", **EVERYTHING)
    assert RunDirectory(tmp_path / "run").record().hub_commits == commits

    newer = push_everything(hub, tmp_path / "model", 2)
    hub.use_here(tmp_path / "second-cache", monkeypatch)
    second = begin(tmp_path / "run", **EVERYTHING)
    assert second.hub_commits == commits
    assert second.fingerprints == first.fingerprints
    assert second.critic.commit == commits["models/org/critic"]
    assert second.scorer.auxiliary_info["judge"].commit == commits["models/org/judge"]
    assert RunDirectory(tmp_path / "run").record().hub_commits == commits
    assert checked_inputs(**EVERYTHING).hub_commits == newer


def test_revision_names_a_branch_or_a_commit(hub, tmp_path):
    old = hub.push_rows("org/sums", 4)
    hub.push_rows("org/sums", 5, branch="draft")
    hub.push_rows("org/sums", 6)
    for revision, count in ((None, 6), ("draft", 5), (old, 4)):
        inputs = begin(tmp_path / "run", **SIMPLE | {"data": {"train": ROWS | {"revision": revision}}})
        assert len(inputs.data.prompts) == count
    for revision in ("v9", "9" * 40):
        result = refused(**SIMPLE | {"data": {"train": ROWS | {"revision": revision}}})
        assert result.cause == "BadInput"
        assert result.message.startswith(f"spec.data.train.revision: org/sums has no revision {revision}; name one")


def test_a_file_has_no_revision(hub, tmp_path):
    (tmp_path / "rows.csv").write_text("question,answer\na,b\n")
    result = refused(**SIMPLE | {"data": {"train": {"path": str(tmp_path / "rows.csv"), "revision": "v1"}}})
    assert result.message.endswith("rows.csv is not on the hub, so it has none; remove it")


def test_a_pinned_commit_that_is_gone_is_named(hub, tmp_path, monkeypatch):
    commit = hub.push_rows("org/sums", 4)
    begin(tmp_path / "run", **SIMPLE)
    hub.push_rows("org/sums", 4)
    del hub.repositories["datasets/org/sums"][commit]
    hub.use_here(tmp_path / "second-cache", monkeypatch)
    assert f"no longer has the commit {commit}, which the run began with" in refused(tmp_path / "run", **SIMPLE).message


def test_in_an_outage_the_cache_serves_only_the_pinned_commit(hub, tmp_path, monkeypatch):
    hub.push_rows("org/sums", 4)
    begin(tmp_path / "run", **SIMPLE)
    hub.fault = lambda *_: (503, {})
    assert len(checked_inputs(tmp_path / "run", **SIMPLE).data.prompts) == 4

    hub.fault = lambda *_: None
    hub.push_rows("org/sums", 6)
    hub.use_here(tmp_path / "second-cache", monkeypatch)
    assert len(checked_inputs(**SIMPLE).data.prompts) == 6
    hub.fault = lambda *_: (503, {})
    assert refused(tmp_path / "run", **SIMPLE).cause == "Storage"


def test_offline_a_cached_data_set_is_pinned_too(hub, monkeypatch):
    commit = hub.push_rows("org/sums", 4)
    checked_inputs(**SIMPLE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    assert checked_inputs(**SIMPLE).hub_commits["datasets/org/sums"] == commit


def test_a_checkpoint_brings_its_commits_to_another_run(hub, tmp_path, monkeypatch):
    hub.push_rows("org/sums", 4)
    first = checked_inputs(**SIMPLE)
    hub.push_rows("org/sums", 6)
    with_checkpoint(monkeypatch, tmp_path, first, hub_commits=first.hub_commits)
    assert checked_inputs(**SIMPLE).fingerprints == first.fingerprints


@pytest.mark.parametrize("field", ["train", "mixture"])
def test_a_run_from_before_the_pins_resumes_and_revision_frees_one_whose_rows_changed(
    hub, tmp_path, monkeypatch, field
):
    def run(**source):
        if field == "train":
            return SIMPLE | {"data": {"train": ROWS | source}}
        return SIMPLE | {"data": {"train": None, "mixture": [ROWS | source | {"name": "a"}]}}

    commit = hub.push_rows("org/sums", 4)
    first = checked_inputs(**run())
    assert "revision" not in repr(first.identity(0)["spec.data"])
    with_checkpoint(monkeypatch, tmp_path, first)
    hub.push_folder("models/org/tiny", tiny_model(tmp_path / "newer"))
    assert checked_inputs(**run()).fingerprints == first.fingerprints

    hub.push_rows("org/sums", 6)
    assert "for a hub data set, set its revision to the old commit" in refused(**run()).message
    assert checked_inputs(**run(revision=commit)).fingerprints == first.fingerprints
