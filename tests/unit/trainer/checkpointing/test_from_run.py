"""What `model.fromRun` comes to. The checkpoints are stand-ins; test_one_run.py has real ones."""

import shutil

import pytest

from nrl_api.errors import UserError
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.spec.recovery import Checkpoints
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.checkpointing import from_run
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.resuming import run_record
from tests.support.common import spec
from tests.support.plugin.stored_runs import write_checkpoint

ONLY_THE_NEWEST = Checkpoints(keep=1, keepBest=False)


def job_config(folder, run_spec):
    return TrainingJobConfig(
        name=folder.name, attempt=1, spec=run_spec, run_directory=str(folder), channel="", door=str(folder.parent)
    )


@pytest.fixture
def trained(tmp_path):
    def make(**model):
        directory = RunDirectory(tmp_path / "first")
        run_record.claim_directory(directory, job_config(directory.path, spec(model=model)), {})
        for step, reward in {2: 0.9, 4: 0.1}.items():
            write_checkpoint(directory, step, {"__0_0.distcp": bytes([step])}, reward)
        return directory

    return make


@pytest.fixture
def resolve(tmp_path):
    def call(checkpoint="best", model=None, **changes):
        source = {"name": None, "fromRun": {"name": str(tmp_path / "first"), "checkpoint": checkpoint}}
        config = job_config(tmp_path / "second", spec(model=source | (model or {}), **changes))
        config, snapshot = from_run.resolve(config, CodeSnapshot(), lambda _: None)
        return config.spec, snapshot

    return call


@pytest.mark.parametrize(("checkpoint", "step"), [("best", 2), ("latest", 4), (2, 2)])
def test_it_becomes_the_other_runs_model_with_that_checkpoints_weights(trained, resolve, checkpoint, step):
    source = trained(revision="v1", configOverrides={"rope_theta": 5}, dtype="float32")
    resolved, _ = resolve(checkpoint)
    assert resolved.model.without_defaults() == {
        "name": "org/model",
        "revision": "v1",
        "configOverrides": {"rope_theta": 5},
    }
    assert resolved.resume_from.document() == {"path": str(source.checkpoints.folder(step)), "state": "weights"}


def test_it_has_the_other_runs_chat_template_even_once_that_run_is_gone(trained, resolve, tmp_path):
    source = trained(chatTemplate="theirs.jinja")
    fs.replace(source.model_files / "chat_template.jinja", b"{{ messages }}")
    first, _ = resolve()
    run_record.claim_directory(RunDirectory(tmp_path / "second"), job_config(tmp_path / "second", first), {})
    write_checkpoint(RunDirectory(tmp_path / "second"), 0, {"__0_0.distcp": b""})
    shutil.rmtree(source.path)
    again, snapshot = resolve()
    assert again == first
    assert snapshot.copies[again.model.chat_template].read_text() == "{{ messages }}"
    with pytest.raises(UserError, match=r"spec\.model changed since"):
        resolve("latest")


def test_the_other_run_keeps_the_checkpoint_until_this_one_has_saved(trained, resolve, tmp_path):
    source = trained()
    own = RunDirectory(tmp_path / "second")
    resolve()
    from_run.release_source(own, has_finished=False)
    source.checkpoints.prune(ONLY_THE_NEWEST)
    assert list(source.checkpoints.scan()) == [4, 2]
    write_checkpoint(own, 0, {"__0_0.distcp": b""})
    from_run.release_source(own, has_finished=False)
    source.checkpoints.prune(ONLY_THE_NEWEST)
    assert list(source.checkpoints.scan()) == [4]


def test_the_choice_stands_while_its_checkpoint_does(trained, resolve):
    source = trained()
    resolve("latest")
    write_checkpoint(source, 6, {"__0_0.distcp": b"6"})
    assert resolve("latest")[0].resume_from.path.endswith("step-4")
    for step in (4, 6):
        shutil.rmtree(source.checkpoints.folder(step))
    assert resolve("latest")[0].resume_from.path.endswith("step-2")


def test_with_another_source_of_weights_it_gives_only_the_model(trained, resolve):
    trained()
    resolved, _ = resolve(resumeFrom={"path": "/workspace/runs/earlier"})
    assert resolved.model.name == "org/model"
    assert resolved.resume_from.document() == {"path": "/workspace/runs/earlier", "state": "full"}


def test_what_it_refuses(trained, resolve):
    with pytest.raises(UserError, match=r"fromRun\.name: .* is no run directory"):
        resolve()
    trained(trustRemoteCode=True, lora={"rank": 4})
    with pytest.raises(UserError, match="trustRemoteCode: required"):
        resolve()
    with pytest.raises(
        UserError, match=r"fromRun\.checkpoint: first has no complete checkpoint of step 3; choose step 4 or 2"
    ):
        resolve(3, {"trustRemoteCode": True, "lora": {"rank": 4}})
    pairs = {"mode": "evaluate", "algorithm": {"name": "dpo"}, "rewards": None, "data": {"eval": [{"path": "a"}]}}
    with pytest.raises(UserError, match="needs the model that the checkpoints began from"):
        resolve(model={"trustRemoteCode": True}, **pairs)
