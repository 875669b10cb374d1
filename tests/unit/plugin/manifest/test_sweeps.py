import io
import json
import re
import sys

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from kubectl_nrl.manifest import sweep
from kubectl_nrl.manifest.loading import load, load_all
from kubectl_nrl.manifest.overrides import Override, parse_override
from nrl_api.errors import UserError
from nrl_api.schema.string_types import RUN_NAME, RUN_NAME_LENGTH
from tests.support.common import PROGRAM, manifest, write_manifest

GRID = ["training.learningRate=1e-6,3e-6", "training.seed=0,1"]
NAMES = ["demo-lr-1e-6-seed-0", "demo-lr-1e-6-seed-1", "demo-lr-3e-6-seed-0", "demo-lr-3e-6-seed-1"]
FLAGS = [f"--set={setting}" for setting in GRID]
POD = "cluster.head.podTemplate"


@pytest.fixture
def file(tmp_path):
    return str(write_manifest(tmp_path / "run.yaml", manifest()))


def names(file, *settings, name=None):
    return [loaded.run.metadata.name for loaded in load_all(file, settings, name)]


def problems(file, *settings):
    with pytest.raises(UserError) as refusal:
        load_all(file, settings)
    return refusal.value.problems


def test_a_sweep_is_the_product_named_and_labelled(file):
    runs = [loaded.run.as_written() for loaded in load_all(file, [*GRID, "metadata.labels.team=a"])]
    assert [tuple(run["spec"]["training"].values()) for run in runs] == [(1e-6, 0), (1e-6, 1), (3e-6, 0), (3e-6, 1)]
    labels = {"team": "a", "nrl.dev/sweep": "demo"}
    assert [run["metadata"] for run in runs] == [{"name": name, "labels": labels} for name in NAMES]


def test_one_value_is_no_sweep(file):
    (only,) = load_all(file, ["training.seed=1"])
    assert only.run.as_written() == manifest(training={"seed": 1})


@pytest.mark.parametrize(
    ("setting", "values"),
    [
        ("training.seed=0, 1 ,2", (0, 1, 2)),
        ("model.revision=1e5,null,010", ("1e5", None, "010")),
        ("cluster.rollout=null,{replicas: 2, gpus: 1}", (None, {"replicas": 2, "gpus": 1})),
        ("entrypoint=[a, b]", (["a", "b"],)),
        ("""entrypoint=[a, "],"],[it's, 'b'']']""", (["a", "],"], ["it's", "b']"])),
        ('rewards[0]={name: "},"}', ({"name": "},"},)),
        (r"data.train.path=a\,b.jsonl", ("a,b.jsonl",)),
        (r"""data.train.path="a,b",it's,c\d's""", ("a,b", "it's", r"c\d's")),
        ("data.train.split=train[:10%],test", ("train[:10%]", "test")),
        ("rollout.engineArgs.gpu_memory_utilization=0.8,0.9", (0.8, 0.9)),
        (r'data.systemPrompt="Think", then \boxed{}, ', (r'"Think", then \boxed{}, ',)),
        (r"data.systemPrompt=Think\, then answer", ("Think, then answer",)),
        ("env[0].value=0,1", ("0,1",)),
        ("entrypoint[2]=--ids=0,1", ("--ids=0,1",)),
        ("code.packages[0]=numpy[a,b]>=1,<3", ("numpy[a,b]>=1,<3",)),
        (r"metadata.annotations.example\.com/why=a, b", ("a, b",)),
        (f"{POD}.metadata.annotations.networks=a,b", ("a,b",)),
        (f"{POD}.spec.containers[0].env[0].value=0,1", ("0,1",)),
        (f"{POD}.spec.containers[0].args[0]=0,1", ("0,1",)),
        ("env[0].value:=0,1", ("0", "1")),
        (r'data.systemPrompt:="Think, then\nanswer",Say: it\, now,null', ("Think, then\nanswer", "Say: it, now", None)),
    ],
)
def test_where_commas_split(setting, values):
    assert parse_override(setting, 9).values == values


@given(st.lists(st.text("ab,\\\"'[]{}: #\né"), min_size=1, max_size=4))
def test_any_texts_can_be_swept_in_quotes(texts):
    assert parse_override(f"data.systemPrompt:={','.join(map(json.dumps, texts))}", 9).values == tuple(texts)


@given(st.sampled_from(["rewards", "training.seed", "image"]), st.text("a0,\\\"'[]{}: #"))
def test_no_value_makes_the_reader_crash(path, raw):
    try:
        outcome = parse_override(f"{path}={raw}", 9).label
    except UserError as error:
        outcome = re.match(r"--set ([\w.]+)", str(error))[1]
    assert outcome == path


def test_lists_and_their_items_can_be_set(tmp_path):
    file = str(write_manifest(tmp_path / "run.yaml", manifest(**PROGRAM)))
    spec = load(file, ["entrypoint=[a, b]", "entrypoint[2]=1,2", "code.packages[0]=emoji>=2,<3"]).run.spec
    assert spec.entrypoint == ["a", "b", "1,2"]
    assert spec.code.packages == ["emoji>=2,<3"]
    (problem,) = problems(file, "entrypoint=python a.py --say 'a: 1,2'")
    assert problem.endswith('write ["python", "a.py", "--say", "a: 1,2"]')


def test_a_flag_removes_a_key_and_changes_a_choice(file):
    flags = ["metadata.labels={a: b, c: d}", "metadata.labels.a=null", "storage.uri=s3://abc"]
    run = load(file, flags).run
    assert run.metadata.labels == {"c": "d"}
    assert run.spec.storage.document() == {"uri": "s3://abc"}


def test_the_later_flag_wins(file):
    assert load(file, ["training.seed=0,1", "spec.training.seed=2"]).run.spec.training.seed == 2
    assert names(file, "training.seed=0,1", "training.seed=2,3") == ["demo-seed-2", "demo-seed-3"]
    assert names(file, "training.seed=0,1", "training={steps: 3}") == ["demo"]
    rewards = load(file, ["rewards[1].name=a:a,a:b", "rewards[2].name=a:c", "rewards[1].name=a:d"]).run.spec.rewards
    assert [reward.name for reward in rewards] == ["math", "a:d", "a:c"]


def test_a_name_stays_when_the_sweep_is_reordered_or_grows(file):
    assert set(NAMES) < set(names(file, "training.seed=2,1,0", "training.learningRate=0.000003,1e-6"))
    assert names(file, "model.name=org/A,org/B")[0] == names(file, "model.name=org/a,org/A")[1]


@pytest.mark.parametrize(
    ("settings", "name", "first"),
    [
        (["rollout.temperature=0.7,1"], "mine", "mine-temperature-0p7"),
        (["model.name=Qwen/Qwen3-0.6B,b"], None, "demo-model-qwen3-0-6b-DIGEST"),
        (["data.systemPrompt:=Be brief.,b"], None, "demo-sp-be-brief-DIGEST"),
        (["rewards=[{name: math}],[{name: 'a:b'}]"], None, "demo-rewards-math-DIGEST"),
        (["cluster.trainer.cpu=1,2", "cluster.head.cpu=3,4"], None, "demo-head-cpu-3-trainer-cpu-1"),
        (GRID, "a" * 53, "a" * 31 + "-lr-1e-6-seed-0-DIGEST"),
    ],
)
def test_names_say_the_values(file, settings, name, first):
    assert re.fullmatch(first.replace("DIGEST", "[0-9a-f]{6}"), names(file, *settings, name=name)[0])


VALUES = st.one_of(st.integers(), st.floats(allow_nan=False), st.text("aA1-/ é"), st.none(), st.lists(st.booleans()))
AXES = st.dictionaries(
    st.text("aB_é", min_size=1), st.lists(VALUES, min_size=2, max_size=3, unique_by=repr), min_size=1, max_size=3
)


@given(st.from_regex(r"[a-z]([-a]{0,51}[a-z0-9])?", fullmatch=True), AXES)
@example("a", {"_": ["", "a"]})
@example("a", {"a": [1, "1"]})
def test_names_are_valid_and_distinct(base, axes):
    run_names = sweep.run_names(
        base, sweep.points([Override(("spec", key), tuple(values)) for key, values in axes.items()])
    )
    assert len(set(run_names)) == len(run_names)
    assert all(re.fullmatch(RUN_NAME, name) and len(name) <= RUN_NAME_LENGTH for name in run_names)


def test_every_run_is_checked_and_each_error_is_told_once(file):
    assert problems(file, "training.steps=1,0", "training.seed=0,1", "rollout.engin=vllm") == (
        "--set: spec.rollout.engin: unknown field; did you mean engine?",
        "--set: spec.training.steps: must be greater than or equal to 1; got 0 "
        "(in 2 of 4 runs, first with training.steps=0 training.seed=0)",
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["training.learningRate=1e-6,0.000001"], "1e-06 is given twice"),
        (["training.seed=0,"], "a value is empty"),
        (["training.learningRate=0,001"], "write 1000 or 0.001"),
        ([r"code.packages=[numpy>1\,<3]"], "put that item in quotes"),
        ([f"training.seed={','.join(map(str, range(20000)))}"], "20000 values, but a sweep may have at most 64"),
        ([f"metadata.labels.a{index}=a,b" for index in range(40)], f"makes {2**40} runs"),
        (["a" + ".a" * 5000 + "=1"], "--set a.a"),
    ],
)
def test_a_bad_sweep_is_refused_before_the_file_is_read(settings, words):
    (problem,) = problems("missing.yaml", *settings)
    assert words in problem


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("training.seed=null,0", "training.seed=null and training.seed=0 make the same run"),
        ("metadata.name=a,b", "metadata.name: must be lower-case"),
        ("metadata.name:=a,b", "after one name"),
        ("code.packages=a,b", 'must be a list; got "a,b"'),
    ],
)
def test_values_that_make_no_sweep(file, setting, words):
    (problem,) = problems(file, setting)
    assert words in problem


def test_the_largest_sweep(file):
    assert len(set(names(file, f"training.seed={','.join(map(str, range(sweep.MAX_RUNS)))}"))) == sweep.MAX_RUNS


def test_a_verb_for_one_run_refuses_a_sweep(nrl, file):
    code, _, err = nrl("rehearse", "-f", file, *FLAGS)
    assert code == 1
    assert err.startswith("error: --set training.learningRate: several values make a sweep")


def test_validate_prints_every_run(nrl, file):
    documents = list(yaml.safe_load_all(nrl("validate", "-f", file, *FLAGS)[1]))
    assert [run["metadata"]["name"] for run in documents] == NAMES
    assert json.loads(nrl("validate", "-f", file, "-o", "json", *FLAGS)[1])["items"] == documents
    assert nrl("validate", "-f", file, "-o", "name", *FLAGS)[1].split() == [f"rlrun.nrl.dev/{name}" for name in NAMES]


def test_render_prints_every_run_from_standard_input_with_each_note_once(nrl, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(json.dumps(manifest(storage=None)).encode())))
    code, out, err = nrl("render", "-f", "-", *FLAGS)
    clusters = [document for document in yaml.safe_load_all(out) if document["kind"] == "RayCluster"]
    assert [cluster["metadata"]["labels"]["nrl.dev/run"] for cluster in clusters] == NAMES
    assert code == 0
    assert err.count("note: ") == 1
