"""All of a run's problems come at once, each of them once."""

import json
import shutil
import subprocess
import sys
import traceback
from functools import partial

import pytest

from nrl_api.errors import UserError
from nrl_api.storage.checkpoints import StoredCheckpoint
from nrl_api.storage.records import CheckpointManifest
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer import failures
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.preflight import storage
from nrl_trainer.preflight.findings import Findings
from nrl_trainer.resuming import resume_points
from tests.support.common import write_rows
from tests.support.trainer.checking import assert_lines, checked_inputs, refused

CODE = """
def length(completions, answer): return [len(text) for text in completions]
def typo(completion, questoin): ...
"""


@pytest.fixture(autouse=True)
def folder(project, tmp_path, monkeypatch):
    folder = shutil.copytree(project, tmp_path / "project")
    (folder / "marks.py").write_text(CODE)
    (folder / "dividing.py").write_text("1 / 0")
    (folder / "needy.py").write_text("import not_installed")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder
    sys.modules.pop("marks", None)


def rewards(*names):
    return [{"name": name} for name in names]


def data(**columns):
    return {"train": {"path": "sums.jsonl", "columns": columns}}


GOOD = {"model": {"name": "model"}, "data": data(), "rewards": rewards("marks:length")}


def test_a_good_run_passes_and_leaves_only_its_rows_in_its_directory(folder, tmp_path):
    inputs = checked_inputs(tmp_path / "run", **GOOD)
    assert len(inputs.data.prompts) == 10
    assert inputs.model.path == str(folder / "model")
    assert inputs.fingerprints["model"] == inputs.model.fingerprint()
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["cache"]


def test_an_image_column_that_no_set_has_is_refused(tmp_path):
    result = refused(tmp_path / "refused", **GOOD, sandbox={"imageColumn": "anser"})
    assert result.message == "spec.sandbox.imageColumn: the data has no column anser; did you mean answer?"
    assert checked_inputs(tmp_path / "run", **GOOD, sandbox={"imageColumn": "Answer"}).data.prompts


def test_each_alternative_of_the_trainer_is_checked(tmp_path):
    trainer = {"alternatives": [{"replicas": 2}, {"memory": "1Mi"}]}
    result = refused(tmp_path / "run", **GOOD, cluster={"trainer": trainer})
    assert result.message.startswith("spec.cluster.trainer.alternatives[1]: with it, spec.cluster.trainer.memory")


def test_every_mistake_has_its_line_and_its_fix(tmp_path):
    result = refused(
        tmp_path,
        model={"name": "./modle"},
        data=data(prompt="questoin", answer="anser"),
        rewards=rewards("math", "marks:length", "marks:lenght", "mraks:length", "marks:typo"),
        checkpoints={"best": {"metric": "rewrad"}},
        resumeFrom={"path": "/no/such/run"},
    )
    assert_lines(
        result.problems,
        "no folder ./modle; did you mean model?",
        "columns.prompt: the data has no column questoin; did you mean question?",
        "columns.answer: the data has no column anser; did you mean answer?",
        "no function lenght; did you mean length?",
        "no module mraks; did you mean marks?",
        "takes completion, which the data does not have; did you mean completions?",
        "takes questoin, which the data does not have; did you mean question?",
        "no such metric; did you mean reward?",
        "spec.resumeFrom.path: there is no /no/such/run",
        "holds files but no run.yaml",
    )
    assert result.cause == "BadInput"
    assert result.message[:13] == "10 problems: "
    assert result.last_lines == []


def test_the_parts_of_a_model_are_checked_one_by_one(folder):
    for file in ("tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        (folder / "model" / file).unlink()
    write_rows(folder / "sums.jsonl", [{"question": "a", "answer": "1"}, {"question": [5], "answer": "1"}])
    changes = {
        "training": {"parallelism": {"context": 3}},
        "cluster": {"trainer": {"replicas": 3}},
        "rollout": {"maxNewTokens": 256},
    }
    assert_lines(
        refused(**GOOD | changes).problems,
        *("tokenizer", "neither model.safetensors", "context: 3 does not divide", "maxNewTokens: leaves no room"),
        "sums.jsonl:2: question must be text",
    )


def test_prompts_are_tokenized_although_the_answers_are_mistyped():
    result = refused(**GOOD | {"data": data(answer="anser") | {"maxPromptTokens": 2}})
    assert_lines(result.problems, "no column anser", "every prompt has more than 2 tokens")


def test_a_mistyped_data_file_hides_only_what_needs_the_data():
    result = refused(
        **GOOD | {"data": {"train": {"path": "summs.jsonl"}}, "rewards": rewards("marks:typo", "marks:no")}
    )
    assert_lines(result.problems, "did you mean sums.jsonl?", "has no function no")


def test_the_tracebacks_of_all_imports_are_kept():
    with pytest.raises(UserError) as error:
        checked_inputs(**GOOD | {"rewards": rewards("dividing:f", "needy:f")})
    logged = "".join(traceback.format_exception(failures.error_to_trace(error.value)))
    assert 'dividing.py", line 1' in logged
    assert 'needy.py", line 1' in logged
    result = failures.describe(error.value)
    assert result.signature == "Missing module"
    assert result.last_lines[-1] == "ZeroDivisionError: division by zero"


def test_code_that_could_not_be_staged_stands_for_the_imports_that_then_fail(folder):
    code_snapshot = CodeSnapshot(project=folder, problems=("spec.code.packages: there is no such package",))
    result = refused(
        None, code_snapshot, **GOOD | {"rewards": rewards("needy:f", "absent:f"), "data": data(prompt="q")}
    )
    assert_lines(result.problems, "spec.code.packages", "no column q")


def test_a_run_directory_that_cannot_be_written(folder):
    result = refused(folder / "sums.jsonl/run", **GOOD)
    assert result.cause == "BadInput"
    assert result.message.startswith("cannot use the run directory")


def test_a_local_run_is_told_of_missing_gpus_along_with_the_rest(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    result = refused(uid=None, **GOOD | {"cluster": {"trainer": {"gpus": 2}}, "data": data(prompt="q")})
    assert_lines(result.problems, "asks for 2 GPUs, and this machine has 0", "no column q")


def test_a_model_too_large_for_the_gpus_is_refused_from_its_config(folder):
    config = folder / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 2**22}))
    result = refused(**GOOD | {"cluster": {"trainer": {"gpus": 1, "gpuType": "Tesla-T4"}}})
    assert_lines(result.problems, "the trainer needs at least 24.0 GiB", "its files lack")


def test_what_forbids_resuming_comes_with_the_rest(tmp_path, monkeypatch):
    manifest = CheckpointManifest.model_construct(
        step=7, identity=checked_inputs(**GOOD).identity(0), model_commit=None
    )
    stored = StoredCheckpoint(tmp_path / "step-7", manifest)
    monkeypatch.setattr(resume_points, "candidates", lambda *_: iter([resume_points.ResumePoint(stored)]))
    broken = GOOD | {"rewards": rewards("marks:no")}
    assert refused(**broken).problems == []
    assert_lines(refused(**broken, training={"steps": 3}).problems, "no function no", "at step 7 already")
    (tmp_path / "project/model/tokenizer_notes").write_text("changed")
    assert_lines(refused(**broken).problems, "no function no", "the files of spec.model changed")


def unreachable(subject):
    raise UserError(f"cannot reach {subject}") from ConnectionError()


def mistyped():
    raise UserError("no such column")


@pytest.mark.parametrize(
    ("checks", "cause", "lines"),
    [
        ([partial(unreachable, "the hub")], "Storage", 0),
        ([partial(unreachable, "the hub"), partial(unreachable, "the bucket")], "Storage", 2),
        ([partial(unreachable, "the hub"), mistyped], "BadInput", 2),
        ([mistyped, mistyped], "BadInput", 0),
        ([{}.popitem], "Exception", 0),
        ([{}.popitem, mistyped], "BadInput", 2),
    ],
)
def test_only_a_pure_outage_is_tried_again(checks, cause, lines):
    findings = Findings()
    assert [findings.check("it", check) for check in checks] == [None] * len(checks)
    with pytest.raises((UserError, KeyError)) as error:
        findings.raise_if_any()
    result = failures.describe(error.value)
    assert result.cause == cause
    assert len(result.problems) == lines


def test_a_probe_that_was_left_behind_does_not_make_the_directory_a_strangers(tmp_path, monkeypatch):
    monkeypatch.setattr(storage.fs, "remove", lambda _: None)
    directory = storage.require_usable(RunDirectory(tmp_path / "run"), "demo", "u1")
    assert any(directory.path.iterdir())
    directory.require_owner("demo", "u1")


WITH_A_BROKEN_TORCH = """
import sys
from tests.support.trainer.checking import refused
assert not {"torch", "transformers", "ray", "jinja2"} & set(sys.modules)
sys.path.insert(0, "broken")
changes = {"rewards": [{"name": "first:f"}], "data": {"train": {"path": "sums.jsonl", "columns": {"prompt": "q"}}}}
print(refused(uid=None, **changes).model_dump_json())
"""


@pytest.mark.integration
def test_a_broken_torch_comes_with_all_that_needs_no_torch_and_after_the_rewards(folder):
    (folder / "broken").mkdir()
    (folder / "broken/torch.py").write_text(
        "print('torch')\nraise ImportError('libcudnn.so.9: cannot open shared object file: No such file or directory')"
    )
    (folder / "first.py").write_text("print('reward')")
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}\n{WITH_A_BROKEN_TORCH}"]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    result = json.loads(lines[-1])
    assert lines.index("reward") < lines.index("torch")
    assert_lines(result["problems"], "has no function f", "no column q", "torch cannot be imported")
    assert result["cause"] == "BadSetup"
    assert result["signature"] == "Missing cuDNN"


@pytest.mark.slow
def test_each_mistyped_engine_argument_has_its_line():
    rollout = {"engine": "vllm", "engineArgs": {"max_num_seq": 4, "enforce_eagre": True, "seed": 1}}
    assert_lines(refused(**GOOD, rollout=rollout).problems, "mean max_num_seqs?", "mean enforce_eager?")


def test_a_metric_or_a_step_that_the_algorithm_would_never_have_is_refused():
    changes = {"algorithm": {"name": "ppo", "critic": {"warmUpSteps": 4}}, "training": {"steps": 4}}
    result = refused(**GOOD | changes, checkpoints={"best": {"metric": "keptShare"}})
    assert_lines(result.problems, "leaves the policy no step", "this run has no such metric")
