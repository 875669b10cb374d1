import io
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kubectl_nrl.manifest.extends import MAX_BASES
from kubectl_nrl.manifest.loading import load
from nrl_api.errors import UserError
from nrl_operator.manifests.merge import merge
from tests.support.common import PROGRAM, manifest, write_manifest

BASE = Path("team/base.yaml")
CHILD = Path("mine/run.yaml")
EXTENDS = "extends: ../team/base.yaml\n"
GIT = {"git": {"url": "https://git.example/team/project"}}


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in (BASE, CHILD):
        file.parent.mkdir()
    write_manifest(BASE, manifest())


def extended(base, child, *flags):
    write_manifest(BASE, manifest(**base))
    write_manifest(CHILD, {"extends": "../team/base.yaml", "spec": child})
    return load(str(CHILD), flags).run.as_written()["spec"]


def problems(text):
    CHILD.write_text(text)
    with pytest.raises(UserError) as refusal:
        load(str(CHILD))
    return refusal.value.problems


def variables(**values):
    return {"env": [{"name": name, "value": value} for name, value in values.items()]}


def head(**fields):
    return {"cluster": {"head": fields}}


def template(**spec):
    return head(podTemplate={"spec": spec})


def test_a_chain_of_partial_bases_each_relative_to_its_file():
    Path("team/site").mkdir()
    Path("team/site/all.yaml").write_text("apiVersion: nrl.dev/v1alpha1\nkind: RLRun\nspec: {training: {seed: 1}}")
    BASE.write_text("extends: site/all.yaml\nmetadata: {labels: {a: b}}\nspec: {training: {steps: 2, seed: 2}}")
    write_manifest(
        CHILD, {"extends": f"../{BASE}", "metadata": {"name": "x"}, "spec": manifest(training={"steps": 3})["spec"]}
    )
    loaded = load(str(CHILD), ["training.batchSize=4"])
    expected = manifest(training={"steps": 3, "seed": 2, "batchSize": 4})
    assert loaded.run.as_written() == expected | {"metadata": {"name": "x", "labels": {"a": "b"}}}
    assert loaded.folder == CHILD.absolute().parent


@pytest.mark.parametrize(
    ("base", "child", "expected"),
    [
        ({"training": {"steps": 2, "seed": 1}}, {"training": {"seed": None}}, {"training": {"steps": 2}}),
        (head(nodeSelector={"a": "1", "b": "2"}), head(nodeSelector={"a": None}), head(nodeSelector={"b": "2"})),
        ({}, {"rewards": [{"name": "a:b"}]}, {"rewards": [{"name": "a:b"}]}),
        (variables(A="1", B="2"), variables(C="4", A="3"), variables(A="3", B="2", C="4")),
        (variables(A="1", B="2"), variables(A=None), variables(B="2")),
        (variables(A="1"), {"env": [{"name": "A"}]}, {"env": [{"name": "A"}]}),
        (variables(A="1"), {"env": None}, {}),
        (
            {"mounts": [{"mountPath": "/a", "emptyDir": {}}, {"mountPath": "/b", "emptyDir": {}}]},
            {"mounts": [{"mountPath": "/a", "configMap": {"name": "c"}}]},
            {"mounts": [{"mountPath": "/a", "configMap": {"name": "c"}}, {"mountPath": "/b", "emptyDir": {}}]},
        ),
        ({}, {"storage": {"uri": "s3://abc"}}, {"storage": {"claimName": None, "uri": "s3://abc"}}),
        (
            {"storage": {"claimName": None, "uri": "s3://abc", "secretName": "keys"}},
            {"storage": {"claimName": "mine"}},
            {"storage": {"claimName": "mine"}},
        ),
        ({"code": GIT | {"packages": ["a"]}}, {"code": {"path": "/a"}}, {"code": {"path": "/a", "packages": ["a"]}}),
        ({"code": {"path": "/a"}}, {"code": GIT}, {"code": GIT}),
        ({"code": {"path": "/a"}}, {"code": {"git": None}}, {"code": {"path": "/a"}}),
        ({}, PROGRAM, PROGRAM),
    ],
)
def test_how_a_manifest_changes_its_base(base, child, expected):
    assert extended(base, child) == manifest(**expected)["spec"]


def test_a_null_in_a_pod_template_is_left_for_the_operator_if_the_base_has_nothing_there():
    base = template(hostname="a", containers=[{"name": "ray", "tty": True, "stdin": True}])
    child = template(hostname=None, securityContext=None, containers=[{"name": "ray", "tty": None, "lifecycle": None}])
    expected = template(containers=[{"name": "ray", "stdin": True, "lifecycle": None}], securityContext=None)
    assert extended(base, child)["cluster"] == expected["cluster"]


def _items(**fields):
    item = st.fixed_dictionaries({"name": st.sampled_from(["ray", "reporter"])}, optional=fields)
    return st.lists(item, max_size=2, unique_by=lambda entry: entry["name"])


WORDS = st.sampled_from("abc")
PODS = st.fixed_dictionaries(
    {},
    optional={
        "containers": _items(image=WORDS, args=st.lists(WORDS, max_size=2), env=_items(value=WORDS)),
        "volumes": _items(emptyDir=st.just({}), secret=st.dictionaries(WORDS, WORDS)),
        "tolerations": _items(value=WORDS),
        "nodeSelector": st.dictionaries(WORDS, WORDS),
    },
)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(PODS, PODS)
def test_pod_templates_merge_as_the_operator_merges_them(base, child):
    assert extended(template(**base), template(**child))["cluster"] == template(**merge(base, child))["cluster"]


def test_each_error_names_the_file_and_the_line_of_its_value():
    BASE.write_text(
        "apiVersion: nrl.dev/v1alpha1\nkind: RLRun\nspec:\n"
        "  model: {name: a}\n  data: {train: {path: a}}\n  rewards: [{name: math}]\n"
        "  training:\n    steps: 0\n    seed: -1\n"
        "  env:\n  - {name: A, value: 1}\n  - {name: B, value: 2}\n"
    )
    errors = problems(
        f"{EXTENDS}spec:\n  model: null\n  rewards: [{{weight: 2}}]\n  training: {{seed: 1, batchSize: 0}}\n"
        "  env:\n  - {name: C, value: 3}\n  - {name: A, value: a}\n"
    )
    assert [problem.split(": ")[:2] for problem in errors] == [
        ["mine/run.yaml:1", "metadata"],
        ["mine/run.yaml:3", "spec.model"],
        ["mine/run.yaml:4", "spec.rewards[0].name"],
        ["team/base.yaml:8", "spec.training.steps"],
        ["mine/run.yaml:5", "spec.training.batchSize"],
        ["team/base.yaml:12", "spec.env[1].value"],
        ["mine/run.yaml:7", "spec.env[2].value"],
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("extends: base.yaml", "run.yaml:1: extends: there is no file mine/base.yaml"),
        ("extends: ../team", "there is no file"),
        ("extends: '-'", "there is no file"),
        ("extends: " + "a" * 5000, "there is no file"),
        ("extends: [a, b]", "the path of one file"),
        ("extends: https://git.example/base.yaml", "on this machine"),
        ("extends: ../mine/run.yaml", "circle: mine/run.yaml extends mine/run.yaml"),
        ("extend: ../team/base.yaml", "extend: unknown field; write extends"),
        (f"spec:\n  {EXTENDS}", "run.yaml:2: spec.extends: unknown field; write extends, at the top level"),
        (f"{EXTENDS}spec:\n  storage: # mine\n    # claimName: a", "run.yaml:3: spec.storage: is empty; write null"),
        (f"{EXTENDS}spec: {{storag: null}}", "did you mean storage?"),
        (f"{EXTENDS}spec: {{storage: {{claimName: a, uri: 's3://abc'}}}}", "exactly one of"),
        (f"{EXTENDS}spec: {{env: [{{name: A}}, {{name: A}}]}}", "A is given 2 times"),
        (f"{EXTENDS}spec: {{env: [{{name: [A]}}]}}", "run.yaml:2: spec.env[1].name: must be text"),
        (f"{EXTENDS}spec: 3", "run.yaml:2: spec: must be a mapping"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_bad_child_gets_one_line(text, words):
    write_manifest(BASE, manifest(**variables(A="1")))
    (problem,) = problems(text)
    assert words in problem


def test_a_fault_in_the_bases_text_names_the_base():
    BASE.write_text("spec:\n\ta: b")
    assert problems(EXTENDS)[0].startswith("team/base.yaml:2: not valid YAML")


def test_a_circle_through_a_link():
    Path("team/link.yaml").symlink_to(CHILD.absolute())
    BASE.write_text("extends: link.yaml")
    assert "circle: mine/run.yaml extends team/base.yaml extends team/link.yaml" in problems(EXTENDS)[0]


def test_the_longest_chain():
    for number in range(1, MAX_BASES + 1):
        Path(f"mine/{number}").write_text(EXTENDS if number == 1 else f"extends: '{number - 1}'")
    assert load(f"mine/{MAX_BASES}").run.metadata.name == "demo"
    assert f"at most {MAX_BASES} bases" in problems(f"extends: '{MAX_BASES}'")[0]


def test_standard_input_extends_from_the_working_folder(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"extends: team/base.yaml")))
    assert load("-").run.as_written() == manifest()


def paths(model, data, resumed, library):
    return {
        "model": {"name": model},
        "data": {"train": {"path": data}},
        "resumeFrom": {"path": resumed},
        "code": {"libraries": [library]},
    }


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (("tiny", "rows", "old", "fork"), ("../team/tiny", "../team/rows", "../team/old", "../team/fork")),
        (
            ("./gone", "gone.jsonl", "gone", "../gone"),
            ("../team/gone", "../team/gone.jsonl", "../team/gone", "../gone"),
        ),
        (("org/model", "org/data", "s3://abc/run", "/opt/fork"), None),
        (("/workspace/model", "builtin:counting", "/workspace/run", "~/fork"), None),
    ],
)
def test_paths_in_a_base_start_at_its_folder(written, meant):
    for name in ("tiny", "rows", "old", "fork"):
        Path("team", name).mkdir()
    assert extended(paths(*written), {}) == manifest(**paths(*meant or written))["spec"]


def test_paths_in_the_launched_manifest_and_in_flags_stay():
    Path("team/tiny").mkdir()
    spec = extended({}, {"model": {"name": "tiny"}}, "data.train.path=tiny")
    assert spec["model"]["name"] == "tiny"
    assert spec["data"]["train"]["path"] == "tiny"


def test_a_path_that_may_be_in_the_repository_stays():
    assert extended({"data": {"train": {"path": "a.jsonl"}}}, {"code": GIT})["data"]["train"]["path"] == "a.jsonl"


def test_a_path_is_right_from_a_linked_folder():
    Path("team/a.jsonl").write_text("rows")
    extended({"data": {"train": {"path": "a.jsonl"}}}, {})
    Path("far/away").mkdir(parents=True)
    Path("far/away/link").symlink_to(CHILD.absolute().parent)
    loaded = load("far/away/link/run.yaml")
    assert (loaded.folder / loaded.run.spec.data.train.path).read_text() == "rows"


def test_a_bases_path_never_means_a_file_of_the_launched_folder():
    Path("mine/rows").mkdir()
    with pytest.raises(UserError, match=r"base.yaml:\d+: spec.data.train.path: rows is not in this base's folder"):
        extended({"data": {"train": {"path": "rows"}}}, {})


def test_a_reward_beside_the_base_is_refused_with_ways_out_that_are_taken():
    base = {"rewards": [{"name": "math"}, {"name": "graders:brief"}]}
    Path("team/graders.py").touch()
    Path("team/math.py").touch()
    with pytest.raises(UserError, match=r"^team/base.yaml:\d+: spec.rewards\[1\].name: .* add ../team to spec.code"):
        extended(base, {})
    for code in ({"libraries": ["../team"]}, GIT):
        assert extended(base, {"code": code})["rewards"] == base["rewards"]
    Path("mine/graders.py").touch()
    assert extended(base, {})["rewards"] == base["rewards"]


def test_a_program_beside_the_base_is_refused():
    Path("team/train.py").touch()
    with pytest.raises(UserError, match=r"spec.entrypoint\[1\]: train.py is beside this base"):
        extended(PROGRAM, {})
    Path("mine/train.py").touch()
    assert extended(PROGRAM, {})["entrypoint"] == ["python", "train.py"]
