"""GRPO with vLLM and `--local`, on tiny models of this year's families."""

import shutil

import pytest
import torch

from nrl_api.storage.run_directory import RunDirectory
from tests.support.plugin.launching import launch
from tests.support.trainer import model_types, naive

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("model_type", model_types.VLLM_IN_A_RUN)
def test_the_engine_follows_the_trainer_and_the_export_is_whole(project, tmp_path, model_type):
    folder = shutil.copytree(project, tmp_path / "project")
    path = model_types.build(tmp_path, model_type)
    launch(folder, tmp_path / "out", f"model.name={path}", "rollout.engine=vllm", "training.steps=3")
    directory = RunDirectory(tmp_path / "out")
    rows = directory.metrics()
    print(model_type, "log-prob gaps:", [row["logprobGap"] for row in rows])
    assert len(rows) == 3
    for row in rows:
        assert row["gradNorm"] > 0
        assert row["logprobGap"] < 1e-5
    assert naive.stored(directory.model).keys() == naive.stored(path).keys()
    trained = naive.load(directory.model).get_output_embeddings().weight
    assert not torch.equal(trained, naive.load(path).get_output_embeddings().weight)
