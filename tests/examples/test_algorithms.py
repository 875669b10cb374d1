"""The example of each algorithm: what it does that the others do not, and that it resumes to the same bits."""

import hashlib
import math
import shutil
from functools import cache

import pytest

from nrl_api.storage.run_directory import RunDirectory
from tests.support.common import write_rows
from tests.support.example_launching import VOWELS, copy_example, launch, launch_output, samples

SHORT = ("training.learningRate=0.003", "checkpoints={everySteps: 1, keep: 9}")
RL = (*VOWELS, "training.steps=4")
PAIRS = ("data.train.path=pairs.jsonl", "data.eval=[{path: pairs.jsonl}]", "training.batchSize=4")
RUNS = {
    **{name: (f"algorithms/{name}.yaml", RL) for name in ("grpo", "gspo", "dr-grpo", "cispo", "rloo", "ppo")},
    "reinforce++": ("algorithms/reinforce-plus-plus.yaml", RL),
    "dapo": ("algorithms/dapo.yaml", (*RL, "algorithm.groupSize=2", "rollout.maxNewTokens=10")),
    "sft": ("algorithms/sft.yaml", (*PAIRS, "training.epochs=1.5")),
    "dpo": ("algorithms/dpo.yaml", (*PAIRS, "training.steps=4")),
    "warm-up": ("warm-up.yaml", (*VOWELS, "training.steps=2", "warmUp.learningRate=0.01")),
    "expert": ("expert.yaml", RL),
    "own-parts": ("own-parts", RL),
}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def manifest(project, tmp_path_factory):
    @cache
    def prepare(name):
        (example, settings) = RUNS[name]
        folder = tmp_path_factory.mktemp("project")
        path = copy_example(example, project, folder)
        pairs = [
            {"prompt": f"{number}+{number}?", "chosen": f"it is {2 * number}", "rejected": "no idea"}
            for number in range(10)
        ]
        write_rows(folder / "pairs.jsonl", pairs)
        return path / "run.yaml" if path.is_dir() else path, (*settings, *SHORT)

    return prepare


@pytest.fixture(scope="module")
def finished(manifest, tmp_path_factory):
    @cache
    def train(name):
        file, settings = manifest(name)
        return launch(file, tmp_path_factory.mktemp("run"), *settings)

    return train


def curve(rows, name):
    return [row.get(name) for row in rows]


def bits(directory):
    rows = [{name: value for name, value in row.items() if "Second" not in name} for row in directory.metrics()]
    return rows, directory.evaluations(), hashlib.sha256((directory.model / "model.safetensors").read_bytes()).digest()


@slow
@pytest.mark.parametrize(
    ("name", "step"),
    [
        *(("warm-up", step) for step in (1, 2, 3)),
        *((name, 2) for name in RUNS if name not in ("warm-up", "own-parts")),
    ],
)
def test_a_resumed_run_has_the_same_bits(manifest, finished, tmp_path, name, step):
    """As if killed while it saved the next step. Step 2 is the warm-up's last."""
    uninterrupted = finished(name)
    (file, settings) = manifest(name)
    resumed = RunDirectory(shutil.copytree(uninterrupted.path, tmp_path / "cut"))
    for folder in (resumed.model, *(stored.folder for stored in resumed.checkpoints.complete() if stored.step > step)):
        shutil.rmtree(folder)
    assert f"Resuming from the checkpoint of step {step}" in launch_output(file, resumed.path, *settings)
    assert bits(resumed) == bits(uninterrupted)
    assert len(set(curve(uninterrupted.metrics(), "gradNorm"))) == len(uninterrupted.metrics()) == 4


@slow
def test_after_the_warm_up_the_reference_is_the_warmed_model(finished):
    first, second, third, fourth = finished("warm-up").metrics()
    assert "reward" not in second
    assert second["loss"] < first["loss"]
    assert second["learningRate"] == 0.01
    assert third["kl"] == pytest.approx(0, abs=1e-9)
    assert third["learningRate"] == 0.003
    assert third["rows"] == 4
    assert fourth["kl"] > 1e-4
    assert max(third["logprobGap"], fourth["logprobGap"]) < 1e-4


@slow
def test_sft_follows_its_schedule_for_its_epochs_and_starts_no_engine(finished):
    directory = finished("sft")
    assert curve(directory.metrics(), "learningRate") == pytest.approx([0.0015, 0.003, 0.003, 0.003 * 0.55])
    before, after = curve(directory.evaluations(), "eval/test/loss")
    assert after < before - 0.5
    assert "engine" not in directory.log(1).read_text()


@slow
def test_dpo_begins_at_chance_and_comes_to_prefer_the_chosen(finished):
    before, after = finished("dpo").evaluations()
    assert before["eval/test/loss"] == pytest.approx(math.log(2))
    assert before["eval/test/accuracy"] == 0.5
    assert after["eval/test/loss"] < 0.5
    assert after["eval/test/accuracy"] == 1


@slow
@pytest.mark.parametrize("name", ["grpo", "rloo", "reinforce++", "ppo"])
def test_the_reference_stays_where_the_run_began(finished, name):
    first, *_, last = finished(name).metrics()
    assert first["kl"] == pytest.approx(0, abs=1e-6)
    assert last["kl"] > 0.01


@slow
def test_dapo_draws_until_its_groups_differ_and_charges_for_length(finished):
    rows = finished("dapo").metrics()
    assert min(curve(rows, "keptShare")) < 1
    assert rows[-1]["rows"] > 4 * 4
    assert all(0 < row["overlongPenalty"] <= 0.2 for row in rows)


@slow
def test_a_second_update_is_clipped_by_the_presets_bounds(finished):
    narrow, wide, single = (finished(name).metrics()[0]["clipShare"] for name in ("gspo", "cispo", "dr-grpo"))
    assert narrow > 0.4 > wide >= single == 0


@slow
def test_ppos_critic_learns_alone_at_first(finished):
    first, second, *_ = rows = finished("ppo").metrics()
    assert first["gradNorm"] == 0
    assert first["value"] == 0
    assert second["kl"] == pytest.approx(0, abs=1e-6)
    assert min(first["valueGradNorm"], second["gradNorm"], rows[-1]["value"]) > 0


@slow
def test_the_experts_rows_are_learned_beside_the_completions(finished):
    first, *_, last = finished("expert").metrics()
    assert last["expertLoss"] < first["expertLoss"] - 0.3
    assert finished("expert").checkpoints.complete()[0].manifest.expert_cursor == 4 * 8


@slow
def test_a_users_parts_take_the_place_of_ours(finished):
    """Ours would give a loss near 0. This one is the surprise at the better replies."""
    directory = finished("own-parts")
    assert all(row["loss"] > 0.3 and row["keptShare"] == 1 for row in directory.metrics())
    assert len({sample["reward"] for sample in samples(directory)}) > 1
