"""`init` and `schema`."""

import io
import json
import runpy
import sys

import pytest
from jsonschema import Draft7Validator

from kubectl_nrl.form import essentials, interview
from kubectl_nrl.manifest import editor_schema
from kubectl_nrl.manifest.loading import load
from nrl_api.schema import yaml_text
from tests.support.common import EXAMPLES, manifest, write_rows


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def typing(monkeypatch):
    def lines(*answers):
        monkeypatch.setattr(sys, "stdin", keys := io.StringIO("".join(f"{answer}\n" for answer in answers)))
        keys.isatty = lambda: True
        return keys

    return lines


def written(folder):
    return load(f"{folder}/run.yaml").run.as_written()


def test_flags_make_a_project_whose_paths_start_from_its_folder(nrl, tmp_path):
    write_rows(tmp_path / "my rows.jsonl", [{"prompt": "a", "answer": 1}])
    flags = ("--algorithm=ppo", "--model=org/model", "--data=my rows.jsonl", "--gpus=8", "--pods=2", "--gpu-type=H100")
    code, out, _ = nrl("init", "My Project_2", *flags, "--uri=s3://bucket")
    changes = {"algorithm": {"name": "ppo"}, "data": {"train": {"path": "../my rows.jsonl"}}}
    changes |= {"cluster": {"trainer": {"gpus": 8, "replicas": 2, "gpuType": "H100"}}}
    changes |= {"rewards": [{"name": "reward:score"}], "storage": {"claimName": None, "uri": "s3://bucket"}}
    assert code == 0
    assert written("My Project_2") == manifest("my-project-2", **changes)
    assert "kubectl nrl doctor -f 'My Project_2/run.yaml'" in out
    assert (tmp_path / "My Project_2/rlrun.schema.json").read_text() == nrl("schema")[1]


def test_the_example_reward_scores_text_and_messages(nrl):
    nrl("init", "a")
    completions = ["so 1,200.", [{"role": "assistant", "content": "7 or -3"}], "no idea", "41"]
    assert runpy.run_path("a/reward.py")["score"](completions, ["1200", "#### -3", "1", 42]) == [1, 1, 0, 0.1]


def test_it_asks_what_no_flag_gives_and_again_after_a_wrong_answer(nrl, typing, world):
    keys = typing("Bad Name", "good", "", "org/data", "main", "mth", "math", "2", "", "NVIDIA-H100", "nrl-workspace")
    code, _, err = nrl("init", "a", "--model=org/model")
    changes = {"data": {"train": {"subset": "main"}}, "cluster": {"trainer": {"gpus": 2, "gpuType": "NVIDIA-H100"}}}
    assert code == 0
    assert written("a") == manifest("good", **changes)
    assert keys.read() == ""
    assert err.count("must be") == 2
    assert "\n  NVIDIA-H100\n" in err


def test_it_does_not_ask_what_cannot_apply(nrl, typing, world, tmp_path):
    keys = typing("", "sft", "", "", "0", "", "", "-")
    assert nrl("init", "a")[0] == 0
    assert keys.read() == ""
    assert written("a")["spec"].keys() == {"model", "algorithm", "data"}
    assert not (tmp_path / "a/reward.py").exists()


def test_it_asks_for_no_claim_beside_a_bucket(nrl, typing, world):
    typing(*[""] * 10)
    code, _, err = nrl("init", "a", "--uri=s3://bucket")
    assert code == 0
    assert "Claim" not in err


def test_an_interview_that_is_interrupted_writes_nothing(nrl, typing, world, tmp_path):
    typing("name")
    assert nrl("init", "a")[0] == 130
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--gpus=two"], "--gpus: spec.cluster.trainer.gpus: must be a whole number"),
        (["--algorithm=grp0"], "did you mean grpo?"),
        (["--algorithm=dpo", "--reward=math"], "--reward: dpo has no use for it"),
        (["--claim=a", "--uri=s3://bucket"], "--claim and --uri: spec.storage: give exactly one"),
        (["--reward=regex"], "write this one into the manifest"),
        (["--subset=main"], "--subset: spec.data.train.subset: only a Hugging Face data set"),
        (["--data="], "--data: spec.data"),
    ],
)
def test_a_wrong_flag_is_named_and_nothing_is_written(flags, error, nrl, tmp_path):
    code, _, err = nrl("init", "a", *flags)
    assert code == 1, err
    assert error in err, err
    assert (tmp_path / "a").exists() is False, err


def test_it_replaces_nothing(nrl, tmp_path):
    (tmp_path / "reward.py").write_text("mine")
    assert "has reward.py already" in nrl("init", ".")[2]
    assert "is no folder" in nrl("init", "reward.py")[2]
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("reward.py", "mine")]


def test_it_asks_the_questions_of_the_beginners_form():
    asked = interview.FIELDS_BY_FLAG.values()
    assert all(
        any(field.contains(question.place) for question in asked)
        for group in essentials.GROUPS.values()
        for field in group
    )


def test_an_editor_accepts_every_example_and_marks_mistakes():
    schema = json.loads(editor_schema.text())
    Draft7Validator.check_schema(schema)
    editor = Draft7Validator(schema)
    for file in EXAMPLES.values():
        editor.validate(yaml_text.parse(file.read_text(), file.name)[0].value)
    editor.validate({"extends": "base.yaml", "spec": {"model": {"dtype": None}, "cluster": {"head": {"cpu": 2}}}})
    for changes in (
        {"trainig": {}},
        {"training": {"steps": 0}},
        {"training": {"maxGradNorm": 0}},
        {"algorithm": {"name": "grp"}},
        {"rewards": [{"weight": 1}]},
        {"cluster": {"trainer": {"memory": 64}}},
    ):
        assert not editor.is_valid(manifest(**changes)), changes
