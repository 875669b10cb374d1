"""Beginning from, evaluating and exporting the checkpoints of a run in a bucket, and those of a reward model."""

import uuid

import pytest
import torch
from safetensors.torch import load

from kubectl_nrl.launch.evaluating import evaluation_spec
from nrl_api.errors import UserError
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.protocol.serving import ExportRequest
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.checkpointing import from_run
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.serving.export import export
from tests.support.common import tiny_run, write_rows
from tests.support.trainer import in_process

pytestmark = pytest.mark.slow


@pytest.fixture
def pairwise(project, tmp_path):
    """Gives a function that returns the spec of an algorithm that trains on pairs."""
    rows = [{"prompt": f"{n}+{n}?", "chosen": f"it is {2 * n}", "rejected": "no idea"} for n in range(6)]
    write_rows(tmp_path / "pairs.jsonl", rows)
    pairs = {"path": str(tmp_path / "pairs.jsonl")}
    common = {"data": {"train": pairs, "eval": [pairs]}, "rewards": None, "rollout": None, "storage": None}
    return lambda name: tiny_run(folder=project, algorithm={"name": name, "groupSize": None}, **common)["spec"]


def resolved(document, run_directory, scratch):
    job_config = TrainingJobConfig(
        name="next", attempt=1, spec=document, run_directory=str(run_directory), channel="", door=str(scratch)
    )
    return from_run.resolve(job_config, CodeSnapshot(), lambda _: None)[0].spec.document()


def assert_exports_its_model(directory, destination):
    export(ExportRequest(run_directory=str(directory.path), checkpoint="latest", destination=str(destination)))
    exported, own = (load(fs.read(folder / "model.safetensors")) for folder in (destination, directory.model))
    torch.testing.assert_close(exported, own, rtol=0, atol=0)
    assert fs.read(destination / "config.json") == fs.read(directory.model / "config.json")


def test_a_run_in_a_bucket(pairwise, project, s3, tmp_path):
    document = pairwise("dpo")
    on_disk = in_process.train(document, tmp_path / "first", project)
    root = fs.to_path(f"{s3.uri}/{uuid.uuid4().hex}")
    in_bucket = RunDirectory(root / "first")
    for name in fs.sizes(on_disk.path):
        fs.copy_in(on_disk.path / name, in_bucket.path / name)

    assert_exports_its_model(in_bucket, root / "exported")
    with pytest.raises(UserError, match="exists; choose a new place"):
        assert_exports_its_model(in_bucket, root / "exported")

    model = {"fromRun": {"name": str(in_bucket.path)}, "dtype": "float32"}
    second = resolved(document | {"model": model}, root / "second", tmp_path)
    from_checkpoint = in_process.train(second, tmp_path / "second", project)
    exported_model = {"name": str(on_disk.model), "dtype": "float32"}
    from_export = in_process.train(document | {"model": exported_model}, tmp_path / "from-export", project)
    assert in_process.bits(from_checkpoint) == in_process.bits(from_export)
    with pytest.raises(UserError, match=r"storage\.uri cannot hold"):
        resolved(document | {"model": model | {"lora": {"rank": 2}}}, root / "third", tmp_path)


def test_a_reward_model(pairwise, project, tmp_path):
    document = pairwise("reward-model")
    trained = in_process.train(document, tmp_path / "trained", project)
    assert_exports_its_model(trained, tmp_path / "exported")
    evaluation = resolved(evaluation_spec(document, str(trained.path), "latest", []), tmp_path / "measured", tmp_path)
    assert in_process.train(evaluation, tmp_path / "measured", project).evaluations() == trained.evaluations()[-1:]
