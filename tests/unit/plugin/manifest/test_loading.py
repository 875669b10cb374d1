import io
import json
import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from nrl_api.errors import UserError
from nrl_api.schema import yaml_text
from tests.support.bad_specs import BAD_NAMES, BAD_SPECS
from tests.support.common import EXAMPLES, PLUGIN, manifest, write_manifest

CLEAN = """\
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: demo}
spec:
  model: {name: org/model}
  data:
    train: {path: org/data}
    systemPrompt: |
      Réfléchis 🙂
      Then answer.
  rewards: [{name: math}]
  training:
    learningRate: 2e-6
"""


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text(CLEAN)
    return path


@pytest.fixture
def validated(nrl, file):
    def run(*arguments):
        code, out, err = nrl("validate", "-f", file, "-o", "json", *arguments)
        assert (code, err) == (0, "")
        return json.loads(out)

    return run


def only_error(result):
    code, out, err = result
    assert code > 0, err
    assert out == "", err
    assert err.count("\n") == 1, err
    assert err.startswith("error: ")
    return err


def test_defaults_are_filled_in(validated):
    spec = validated()["spec"]
    assert spec["algorithm"]["name"] == "grpo"
    assert spec["algorithm"]["groupSize"] == 8
    assert spec["training"]["learningRate"] == 2e-6


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.rstrip().encode(),
        f"# comment\n---\n{CLEAN}---\n".encode(),
        f"{CLEAN}  rollout:\n".encode(),
        f"{CLEAN}status: {{phase: Failed}}\n".replace("{name: demo}", "{name: demo, uid: x, generation: 2}").encode(),
        json.dumps(yaml_text.parse(CLEAN, "")[0].value, indent="\t").encode(),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "no-newline", "separators", "empty-section", "from-the-server", "json-tabs"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(validated, file, saved):
    expected = validated()
    file.write_bytes(saved)
    assert validated() == expected


def test_its_own_output_reads_back_from_standard_input(nrl, file, monkeypatch):
    _, first, _ = nrl("validate", "-f", file)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(first.encode())))
    assert nrl("validate", "-f", "-") == (0, first, "")


@pytest.mark.parametrize(("changes", "field", "words"), BAD_SPECS)
def test_a_bad_spec_gets_one_line_that_names_the_field(nrl, file, changes, field, words):
    write_manifest(file, manifest(**changes))
    error = only_error(nrl("validate", "-f", file))
    assert f" {field}: " in error
    assert words in error


@pytest.mark.parametrize("name", BAD_NAMES)
def test_a_name_that_kuberay_would_refuse(nrl, file, name):
    assert "--name: metadata.name: " in only_error(nrl("validate", "-f", file, "--name", name))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN + "    learningRate: 1\n", "run.yaml:14: spec.training.learningRate: given twice, first on line 13"),
        (CLEAN.replace("rewards", "reward"), "run.yaml:11: spec.reward: unknown field; did you mean rewards?"),
        (CLEAN + "\tsteps: 3\n", "run.yaml:14: not valid YAML"),
        (CLEAN.replace("kind: ", "kind:\xa0"), "no-break space"),
        (f"```yaml\n{CLEAN}```", "Markdown fence"),
        (CLEAN.replace("2e-6", ".nan"), "run.yaml:13: spec.training.learningRate: must be a finite number"),
        (CLEAN.replace("2e-6", "!!python/name:os.system ''"), "run.yaml:13: the tag"),
        (CLEAN.replace("2e-6", "\0"), "run.yaml:13: not valid YAML"),
        (f"{CLEAN}---\n{CLEAN}", "run.yaml:15: a second document"),
        (CLEAN.replace("RLRun", "Pod"), "run.yaml:2: kind: must be RLRun"),
        ("", "is empty"),
        ("- a", "must be a mapping"),
        ("a: &a [*a]", "levels"),
        ("[" * 5000, "levels"),
        (
            "a0: &a0 [1, 1]\n"
            + "".join(f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(30)),
            "values",
        ),
        ("#" * 2**21, "larger than 1 MiB"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_bad_file_gets_one_line_that_names_the_place(nrl, file, text, words):
    file.write_text(text)
    assert words in only_error(nrl("validate", "-f", file))


def test_another_encoding_is_named_and_not_guessed(nrl, file):
    file.write_bytes(CLEAN.encode("cp1252", "replace"))
    assert "run.yaml:9: not valid UTF-8" in only_error(nrl("validate", "-f", file))


def test_every_error_is_listed(nrl, file):
    write_manifest(file, manifest(training={"steps": 0}, rollout={"engin": "vllm"}))
    assert len(nrl("validate", "-f", file)[2].splitlines()) == 2


def test_set_follows_the_type_of_the_field(validated):
    settings = ["training.steps=7", "spec.model.revision=1e5", "data.systemPrompt=Say: a=b", "rewards[1].name=a:b"]
    settings += ["training.learningRate=null", r"cluster.trainer.nodeSelector.example\.com/pool=1"]
    spec = validated(*(f"--set={setting}" for setting in settings))["spec"]
    assert spec["training"]["steps"] == 7
    assert spec["training"]["learningRate"] == 1e-6
    assert spec["model"]["revision"] == "1e5"
    assert spec["data"]["systemPrompt"] == "Say: a=b"
    assert spec["rewards"][1]["name"] == "a:b"
    assert spec["cluster"]["trainer"]["nodeSelector"] == {"example.com/pool": "1"}


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("training.stepz=1", "--set: spec.training.stepz: unknown field; did you mean steps?"),
        ("trainin.steps=1", "--set: spec.trainin: unknown field; did you mean training?"),
        ("cluster.head.nodeSelector={a b: c}", "'a b' is not a label's key"),
        ("cluster.head.podTemplate.spec.containers[0].name=main", "the Ray container is named ray"),
        ("training.steps", "write it as"),
        ("rewards[5].name=math", "highest index is 1"),
        ("model.name.x=1", "spec.model.name is not a mapping"),
    ],
)
def test_a_bad_setting(nrl, file, setting, words):
    assert words in only_error(nrl("validate", "-f", file, "--set", setting))


@given(st.text())
def test_any_text_survives_being_written_and_read(text):
    assert yaml_text.parse(yaml_text.dump({"a": text}), "")[0].value == {"a": text}


@given(st.text("ab:-[]{}&*!|>'\"%@`,? \n\t<=.0e_x"))
def test_no_text_makes_the_parser_crash(text):
    try:
        outcome = yaml_text.parse(text, "f")
    except UserError as error:
        outcome = str(error)
    assert isinstance(outcome, list) or outcome.startswith("f:")


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_examples_render(nrl, example):
    code, out, err = nrl("render", "-f", example, "-n", "team")
    assert (code, err) == (0, "")
    kinds = ["Secret", "NetworkPolicy", "RayCluster"]
    if example.name == "coding-agent.yaml":
        kinds = ["Secret", *["NetworkPolicy"] * 4, "RayCluster", "Pod"]
    if example.parent.name == "environments":
        kinds = ["Secret", *["NetworkPolicy"] * 2, "RayCluster", "Service", "Pod"]
    if "entrypoint" not in example.read_text():
        kinds.append("Pod")  # The preflight's.
    assert [(document["kind"], document["metadata"]["namespace"]) for document in yaml.safe_load_all(out)] == [
        (kind, "team") for kind in kinds
    ]


def test_an_engine_argument_that_would_break_training_is_refused(nrl, file):
    write_manifest(file, manifest(rollout={"engineArgs": {"dtype": "half"}}))
    assert "engineArgs.dtype: cannot be given here: set spec.model.dtype" in only_error(nrl("validate", "-f", file))


def test_a_run_without_storage_still_renders_but_does_not_launch(nrl, file, monkeypatch):
    monkeypatch.setenv("PATH", "")
    write_manifest(file, manifest(storage=None))
    words = "spec.storage.claimName"
    code, _, err = nrl("render", "-f", file)
    assert code == 0
    assert words in err
    assert words in only_error(nrl("launch", "-f", file))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--local"], "needs --output"),
        (["--output", "folder"], "needs --local"),
        (["--local", "--output", "x", "-n", "a"], "uses no cluster"),
        (["--folow"], "--follow"),
        (["--set", "model.name=run.yaml"], "run.yaml is on this machine"),
        ([], "kubectl is not on PATH"),
    ],
)
def test_a_launch_that_cannot_work_says_why(nrl, file, monkeypatch, arguments, words):
    monkeypatch.setenv("PATH", "")
    write_manifest(file, manifest())
    assert words in only_error(nrl("launch", "-f", file, *arguments))


def test_an_ascii_locale_changes_nothing(file):
    environment = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "Réfléchis" in subprocess.check_output([PLUGIN, "validate", "-f", file], env=environment).decode()


def test_starting_the_plugin_imports_nothing_slow():
    code = "import sys, kubectl_nrl.main; print({'pydantic', 'yaml', 'rich', 'torch', 'kubernetes'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
