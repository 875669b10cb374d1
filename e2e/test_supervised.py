"""SFT and DPO, on real KubeRay."""

import math

import pytest

from tests.support.common import write_rows

pytestmark = pytest.mark.slow
PAIRS = [
    {"prompt": f"{number}+{number}?", "chosen": f"it is {2 * number}", "rejected": "no idea"} for number in range(12)
]


@pytest.fixture
def trained(new_run, tmp_path):
    """Gives a function that trains on two ranks, from files that only the launch brings."""

    def train(name, **training):
        write_rows(tmp_path / "train.jsonl", PAIRS[:9])
        write_rows(tmp_path / "test.jsonl", PAIRS[9:])
        run = new_run(
            name,
            algorithm={"name": name, "groupSize": None},
            data={"train": {"path": "train.jsonl"}, "eval": [{"path": "test.jsonl"}]},
            rewards=None,
            rollout=None,
            training=training,
            cluster={"trainer": {"replicas": 2}},
            project="pairs",
        )
        assert "step 4/4" in run.nrl("launch", "-f", run.file, "--follow")
        assert "EngineWorker" not in run.nrl("logs", run.name)
        assert [evaluation["step"] for evaluation in run.status["evaluations"]] == [0, 4]
        return run, *(evaluation["metrics"] for evaluation in run.status["evaluations"])

    return train


def test_sft(trained):
    run, before, after = trained("sft", backend="megatron")
    assert after["eval/test/loss"] < before["eval/test/loss"] - 0.5
    assert run.name in run.nrl("list", "--project=pairs")
    assert run.name not in run.nrl("list", "--project=others")


def test_dpo(trained):
    run, before, after = trained("dpo")
    assert before["eval/test/loss"] == pytest.approx(math.log(2), abs=1e-3)
    assert before["eval/test/accuracy"] == 0.5
    assert after["eval/test/accuracy"] == 1
    assert "accuracy" in run.nrl("status", run.name).partition("\nEvaluations\n")[2]
