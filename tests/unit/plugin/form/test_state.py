"""The form's logic, with no web UI."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kubectl_nrl.form import essentials, loading
from kubectl_nrl.form.fields import ROOT, FieldKind, FormField, field_at
from kubectl_nrl.form.relevance import Relevance
from kubectl_nrl.form.state import FormState, validate_document
from kubectl_nrl.manifest.loading import load
from nrl_api.errors import UserError
from nrl_api.redaction.secret_names import without_secrets
from nrl_api.spec.presets import OFFLINE, PRESETS
from tests.support.common import AWKWARD, EXAMPLES, PROGRAM, manifest, write_manifest


def leaves(field, value):
    if not field.is_nested:
        return [(field, value)]
    items = enumerate(value) if field.kind is FieldKind.LIST else value.items()
    return [leaf for key, item in items for leaf in leaves(field / key, item)]


def spec_of(state):
    result = state.result()
    assert result.faults == []
    return result.document["spec"]


@pytest.mark.parametrize("file", EXAMPLES.values(), ids=EXAMPLES)
def test_an_example_means_the_same_once_each_value_has_been_text(file, tmp_path):
    state = loading.from_file(file)
    run = load(str(file)).run
    for field, value in leaves(ROOT, run.as_written()):
        state.put(field, field.parse(field.format(value)))
    (tmp_path / "out.yaml").write_text(state.result().yaml)
    assert load(str(tmp_path / "out.yaml")).run.document() == run.document()
    assert loading.from_run(run.document(), file.parent).result().document == state.result().document


@pytest.mark.parametrize(
    ("written", "minimal"),
    [
        ({"name": "grpo", "groupSize": 8, "clip": {"high": 0.2}}, None),
        ({"name": "dapo", "clip": {"high": 0.2, "low": 0.2}}, {"name": "dapo", "clip": {"high": 0.2}}),
        ({"name": "dapo", "clip": {"high": 0.28}}, {"name": "dapo"}),
        ({"name": "ppo", "groupSize": 8}, {"name": "ppo", "groupSize": 8}),
        ({"groupSize": 8, "kl": {"coefficient": 0, "estimator": "k1"}}, {"kl": {"coefficient": 0, "estimator": "k1"}}),
    ],
)
def test_only_what_differs_from_the_preset_is_written(written, minimal, tmp_path):
    assert spec_of(FormState(manifest(algorithm=written), tmp_path)).get("algorithm") == minimal


def test_with_lora_the_form_knows_its_default_learning_rate_and_keeps_the_other(tmp_path):
    state = FormState(manifest(model={"lora": {}}, training={"learningRate": 1e-6}), tmp_path)
    assert state.default(field_at("spec.training.learningRate")) == 1e-5
    assert spec_of(state)["training"] == {"learningRate": 1e-6}


def test_an_empty_section_a_false_and_a_null_that_mean_something_stay(tmp_path):
    document = manifest(model={"lora": {}}, monitors={"tensorboard": {}}, cluster={"computeDomain": False})
    document["spec"]["cluster"]["head"] = {"podTemplate": {"spec": {"securityContext": None}}}
    assert spec_of(FormState(document, tmp_path)) == document["spec"]


@settings(max_examples=20)
@given(st.lists(st.sampled_from(list(PRESETS)), max_size=4))
def test_going_through_other_algorithms_loses_nothing(names):
    algorithm = {"name": "ppo", "critic": {"learningRate": 0.5}, "entropyBonus": 0.1, "teacher": "a"}
    models = [{"name": "a", "model": "b"}]
    state = FormState(manifest(algorithm=algorithm, auxiliaryModels=models, rollout={"temperature": 0.5}), None)
    before = spec_of(state)
    for name in names:
        state.put(essentials.ALGORITHM, name)
        spec = spec_of(state)
        assert ("critic" in spec.get("algorithm", {})) == (name == "ppo")
        assert ("rollout" in spec) == (name not in OFFLINE)
    state.put(essentials.ALGORITHM, "ppo")
    assert spec_of(state) == before


def test_no_field_of_a_valid_run_is_hidden():
    for file in EXAMPLES.values():
        run = load(str(file)).run
        stated = run.as_written() | {"spec": run.spec.without_defaults()}
        assert validate_document(Relevance(stated).keep_applicable(stated))[0].document() == run.document()


def test_a_program_takes_the_place_of_the_trainers_fields(tmp_path):
    state = FormState(manifest(auxiliaryModels=[{"name": "a", "model": "b"}], training={"steps": 3}), tmp_path)
    state.put(field_at("spec.entrypoint"), PROGRAM["entrypoint"])
    assert spec_of(state) == manifest(**PROGRAM)["spec"]


def test_a_field_that_is_hidden_hides_no_other(tmp_path):
    cluster = {"rollout": {"gpus": 1}}
    state = FormState(manifest(algorithm={"name": "dpo"}, cluster=cluster), tmp_path)
    state.put(field_at("spec.entrypoint"), PROGRAM["entrypoint"])
    assert spec_of(state) == manifest(**PROGRAM, cluster=cluster)["spec"]


@pytest.mark.parametrize("name", PRESETS)
def test_the_copy_of_a_run_takes_another_algorithms_preset(name, tmp_path):
    state = loading.from_run(validate_document(manifest())[0].document(), tmp_path)
    state.put(essentials.ALGORITHM, name)
    teacher = {"teacher": "a"} if name == "distill" else {}
    if teacher:
        state.put(field_at("spec.algorithm.teacher"), "a")
        state.put(field_at("spec.auxiliaryModels"), [{"name": "a", "model": "b"}])
    assert spec_of(state).get("algorithm", {"name": "grpo"}) == {"name": name} | teacher


def test_removing_an_item_keeps_what_is_switched_off_in_the_others(tmp_path):
    sources = [{"secretRef": {"name": name}} for name in "abc"]
    state = FormState(manifest(envFrom=sources), tmp_path)
    items = field_at("spec.envFrom")
    for index in range(3):
        state.switch_section(items / index / "secretRef", False)
    state.remove_item(items / 1)
    for index in range(2):
        state.switch_section(items / index / "secretRef", True)
    assert spec_of(state)["envFrom"] == sources[::2]


def test_a_section_that_is_switched_off_comes_back_complete(tmp_path):
    state = FormState(manifest(model={"lora": {"rank": 4}}), tmp_path)
    lora = field_at("spec.model.lora")
    state.switch_section(lora, False)
    assert "lora" not in spec_of(state)["model"]
    state.switch_section(lora, True)
    assert spec_of(state)["model"]["lora"] == {"rank": 4}


@given(st.lists(st.sampled_from(AWKWARD) | st.text(st.characters(exclude_categories=["Cs"])), min_size=1, max_size=4))
def test_any_words_survive_being_yaml(words):
    values = {"spec.entrypoint": words, "spec.workflow.args": {"a": words[0], "b": "\n".join([*words, ""])}}
    for path, value in values.items():
        assert field_at(path).parse(field_at(path).format(value)) == value


@pytest.mark.parametrize(
    ("path", "text", "reason"),
    [
        ("spec.training.steps", "1.5", 'must be a whole number; got "1.5"'),
        ("spec.training.learningRate", "0,1", 'must be a number; got "0,1"'),
        ("spec.training.learningRate", "nan", "must be a finite number"),
        ("spec.rollout.engineArgs", "a: [", "line 1: not valid YAML"),
        ("spec.rollout.engineArgs", "a: 1\n---\nb: 2", "holds several documents"),
        ("spec.rollout.engineArgs", "words", "must be a mapping"),
        ("spec.rollout.stop", "END", "must be a list"),
        ("spec.cluster.trainer.memory", "64", "must be a size with a unit"),
    ],
)
def test_a_wrong_text_is_a_fault_of_its_field_and_is_kept(path, text, reason, tmp_path):
    state = essentials.starter_state(tmp_path)
    field = field_at(path)
    state.put(field, field.parse(text))
    result = state.result()
    (fault,) = result.faults
    assert result.run is None
    assert fault.place == field.place
    assert fault.reason.startswith(reason)
    assert field.format(state.get(field)) == text


def test_a_wrong_value_loads_but_an_unknown_field_is_refused_by_its_line(tmp_path):
    file = write_manifest(tmp_path / "run.yaml", manifest(training={"steps": 0}))
    assert [fault.place for fault in loading.from_file(file).result().faults] == [("spec", "training", "steps")]
    with pytest.raises(UserError, match=r"run.yaml:\d+: spec.trainig: unknown field; did you mean training"):
        loading.from_file(write_manifest(file, manifest(trainig={"steps": 1})))


def test_an_upload_may_extend_a_file_of_the_folder(tmp_path):
    write_manifest(tmp_path / "base.yaml", manifest())
    state = loading.from_file(tmp_path / "upload.yaml", b"\xef\xbb\xbfextends: base.yaml\r\nspec: {project: a}\r\n")
    assert spec_of(state) == manifest(project="a")["spec"]


def test_a_secret_that_a_run_directory_left_out_must_be_given_again(tmp_path):
    run = without_secrets(manifest(env=[{"name": "KEY", "value": "secret"}], suspend=True))
    result = loading.from_run(run, tmp_path).result()
    assert [FormField(fault.place).path for fault in result.faults] == ["spec.env[0].value"]
    assert "suspend" not in result.document["spec"]


def test_yaml_that_cannot_be_read_is_still_in_the_manifest(tmp_path):
    state = essentials.starter_state(tmp_path)
    field = field_at("spec.rollout.engineArgs")
    state.put(field, field.parse("a: ["))
    assert state.result().document["spec"]["rollout"] == {"engineArgs": "a: ["}


def test_white_space_is_a_value_of_prose():
    assert field_at("spec.data.replyPrefix").parse("\n") == "\n"
    assert field_at("spec.data.replyPrefix").parse("") is None


def test_a_default_that_may_matter_stays_while_another_field_is_wrong(tmp_path):
    algorithm = {"kl": {"coefficient": 0, "estimator": "k1"}}
    result = FormState(manifest("Wrong Name", algorithm=algorithm), tmp_path).result()
    assert result.document["spec"]["algorithm"] == algorithm


def test_the_copy_of_a_run_that_is_no_longer_valid_has_no_defaults(tmp_path):
    run = validate_document(manifest())[0].document() | {"metadata": {"name": "Wrong Name"}}
    assert loading.from_run(run, tmp_path).result().document == manifest("Wrong Name")


def test_typing_into_a_section_that_is_off_brings_back_its_other_values(tmp_path):
    state = FormState(manifest(cluster={"trainer": {"gpus": 1, "memory": "64Gi"}}), tmp_path)
    state.switch_section(field_at("spec.cluster.trainer"), False)
    state.put(essentials.GPUS, 2)
    assert spec_of(state)["cluster"] == {"trainer": {"gpus": 2, "memory": "64Gi"}}
