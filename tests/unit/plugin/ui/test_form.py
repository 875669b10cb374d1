"""The form, with a stand-in for the browser."""

import base64
import random
import re

import pytest

from e2e.cluster.shell import until
from kubectl_nrl.form import layout, loading
from kubectl_nrl.form.fields import ROOT, SPEC, FieldKind
from kubectl_nrl.form.state import FormState, validate_document
from kubectl_nrl.manifest.loading import load
from nrl_api import names
from nrl_api.errors import UserError
from nrl_api.rlrun import RLRun
from nrl_api.schema import openapi
from nrl_api.spec.presets import PRESETS
from nrl_api.spec.rewards import BUILT_IN
from tests.support.common import AWKWARD, EXAMPLES, manifest, write_manifest
from tests.support.plugin.doctor_world import apis, named, node

ESSENTIALS = {
    *("metadata.name", "spec.algorithm.name", "spec.model.name", "spec.data.train.path", "spec.data.train.subset"),
    *("spec.rewards", "spec.rewards[0]", "spec.rewards[0].name", "spec.storage.claimName", "spec.storage.uri"),
    *(f"spec.cluster.trainer.{key}" for key in ("gpus", "replicas", "gpuType")),
}


def unfolded(field):
    """Returns a value with every section on, and an item in every list, or one of each kind of reward."""
    if field.place[-1:] == ("rewards",) and field.kind is FieldKind.LIST:
        return [{"name": name} for name in (*BUILT_IN, "a:b")]
    if field.kind is FieldKind.LIST:
        return [unfolded(field / 0)]
    return {child.place[-1]: unfolded(child) for child in field.children if child.is_nested}


def unfolded_states(folder):
    """Returns states that, between them, show every field."""
    everything = unfolded(ROOT)
    ppo = {"name": "ppo", "sampling": "dynamic", "critic": {"model": "a"}, "expert": {}}
    own_workflow = {"workflow": {"name": "a:b"}}
    generated_set = {"rows": 1} | own_workflow
    specs = (
        {"data": {key: {"rows": 1} for key in ("train", "warmUp", "expert")}, "warmUp": {}, "algorithm": ppo},
        {"data": {"mixture": [generated_set], "eval": [generated_set]}},
        own_workflow,
        everything["spec"] | {"algorithm": ppo, "buffer": {"kind": "sql"}},
        {"algorithm": {"name": "dpo"}, "mode": "evaluate"},
        {"algorithm": {"importanceSampling": "icepop"}},
        {"algorithm": {"importanceSampling": "dppo"}},
        {"entrypoint": ["a"]},
        {"cluster": {"rollout": {}}},
    )
    return [FormState(everything | {"spec": spec}, folder) for spec in specs]


def test_every_field_of_the_spec_can_be_reached(open_form, no_cluster, tmp_path):
    form = open_form()
    reached = set()
    for state in unfolded_states(tmp_path):
        form.begin_with(form.context.add_form_state(state))
        reached |= {re.sub(r"\[\d+\]", "[]", path) for path in form.all_fields()}
    fields = {path for path, node, _ in openapi.fields(openapi.schema_of(RLRun)) if "properties" not in node}
    assert len(fields) > 350
    assert fields - reached == {"apiVersion", "kind"}


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(0, marks=pytest.mark.integration),
        *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4)),
    ],
)
def test_any_half_typed_text_is_shown_as_typed(seed, open_form, no_cluster, tmp_path):
    rng = random.Random(seed)
    form = open_form()
    texts = [*AWKWARD, "", " ", "-", "1e", "0", "-1", "nan", "9" * 5000, "[", "{a: 1}", "[1]", "a:", "*a", "gs://"]
    for state in unfolded_states(tmp_path):
        for tab in layout.tabs():
            form.begin_with(form.context.add_form_state(state)).show(tab)
            text_inputs = [path for path, widget in form.fields.items() if widget.kind in ("line", "multiline")]
            typed = {path: rng.choice(texts) for path in text_inputs}
            for path, text in typed.items():
                form.edit("type", path, text=text)
            shown = {path: widget.text for path, widget in form.refresh().fields.items() if path in typed}
            assert shown.items() <= typed.items()


def test_a_new_field_appears_with_its_description(open_form, no_cluster, monkeypatch):
    new = {"type": "integer", "default": 3, "description": "Just added."}
    monkeypatch.setitem(openapi.schema_of(RLRun)["properties"]["spec"]["properties"], "brandNew", new)
    widget = open_form().show("More").fields["spec.brandNew"]
    assert (widget.label, widget.placeholder, widget.description) == ("Brand new", "3", "Just added.")


@pytest.mark.parametrize("file", EXAMPLES.values(), ids=EXAMPLES)
def test_an_example_survives_loading_and_switching(file, open_form, no_cluster):
    form = open_form().load(path=str(file))
    loaded = form.manifest
    assert validate_document(loaded)[0].document() == load(str(file)).run.document()
    assert form.view.notice == ""

    before = {tab: form.show(tab).view.widgets for tab in (*layout.tabs(), None)}
    if algorithm := form.fields.get("spec.algorithm.name"):
        for name in (*PRESETS, algorithm.text):
            form.choose("spec.algorithm.name", name)
    assert {tab: form.show(tab).view.widgets for tab in before} == before
    assert form.manifest == loaded


@pytest.mark.parametrize(
    "name", [name if name == "judge/run.yaml" else pytest.param(name, marks=pytest.mark.slow) for name in EXAMPLES]
)
def test_an_example_can_be_typed_in(name, open_form, no_cluster, tmp_path):
    written = open_form(EXAMPLES[name]).manifest
    form = open_form(write_manifest(tmp_path / "blank.yaml", {"apiVersion": names.API_VERSION, "kind": names.KIND}))
    tab_of = {field: tab for tab, fields in layout.tabs().items() for field in fields}
    values = {ROOT / part / key: value for part in ("metadata", "spec") for key, value in written[part].items()}
    leading = [SPEC / key for key in ("entrypoint", "mode", "algorithm", "warmUp", "data", "rewards")]
    for field in sorted(values, key=lambda field: leading.index(field) if field in leading else len(leading)):
        form.show(tab_of[field]).type_in(field, values[field])
    assert form.manifest == written


def test_a_beginner_sees_the_essentials_and_switching_loses_nothing(open_form, no_cluster):
    form = open_form()
    assert form.fields.keys() == ESSENTIALS
    form.type("metadata.name", " mine ").show("Training").type("spec.training.learningRate", "3e-5")
    form.show(None).type("spec.storage.claimName", "disk").type("spec.storage.claimName", "")
    assert form.fields.keys() == ESSENTIALS
    assert form.manifest["metadata"] == {"name": "mine"}
    assert form.manifest["spec"]["training"] == {"learningRate": 3e-5}
    assert "storage" not in form.manifest["spec"]
    assert form.show("Training").fields["spec.training.learningRate"].text == "3e-5"


def test_loaded_fields_that_the_algorithm_does_not_use_are_named_and_kept(open_form, no_cluster, tmp_path):
    document = manifest(algorithm={"name": "dpo"}, rollout={"temperature": 0.5}, cluster={"rollout": {"gpus": 2}})
    form = open_form(write_manifest(tmp_path / "run.yaml", document))
    assert form.view.notice.endswith(": spec.rewards[0].name, spec.rollout.temperature, spec.cluster.rollout.gpus")
    assert form.view.valid
    form.choose("spec.algorithm.name", "")
    assert form.view.notice == ""
    assert form.manifest == manifest(rollout={"temperature": 0.5}, cluster={"rollout": {"gpus": 2}})


def test_fields_follow_the_algorithm_and_the_reward(open_form, no_cluster):
    form = open_form().type("spec.rewards[0].name", "regex")
    assert form.fields["spec.rewards[0].pattern"].faults == ["required for regex"]
    assert "spec.algorithm.critic.learningRate" not in form.show("Algorithm").fields
    assert "spec.algorithm.critic.learningRate" in form.choose("spec.algorithm.name", "ppo").fields
    assert form.fields["spec.algorithm.groupSize"].placeholder == "1"
    shown = form.choose("spec.algorithm.name", "dpo").all_fields()
    assert "spec.algorithm.beta" in shown
    assert not [path for path in shown if re.search("rollout|rewards|critic|groupSize", path)]
    assert form.view.valid


def test_a_beginners_field_stays_while_it_is_cleared(open_form, no_cluster, tmp_path):
    form = open_form(write_manifest(tmp_path / "run.yaml", manifest(rewards=[{"name": "math", "weight": 2}])))
    form.type("spec.rewards[0].weight", "").type("spec.rewards[0].weight", "3")
    assert form.manifest["spec"]["rewards"] == [{"name": "math", "weight": 3}]


def test_a_checkbox_that_is_ticked_and_cleared_again_follows_the_next_preset(open_form, no_cluster):
    form = open_form().show("Algorithm")
    form.tick("spec.algorithm.kl.inReward", True).tick("spec.algorithm.kl.inReward", False)
    assert form.choose("spec.algorithm.name", "ppo").manifest["spec"]["algorithm"] == {"name": "ppo"}


def test_an_edit_reaches_the_item_that_was_on_the_screen(open_form, no_cluster, tmp_path):
    form = open_form(write_manifest(tmp_path / "run.yaml", manifest(env=[{"name": name} for name in "ABC"])))
    form.show("Code").edit("remove", "spec.env[0]").edit("remove", "spec.env[0]")
    form.edit("type", "spec.env[2].value", text="c").edit("type", "spec.env[0].value", text="a")
    assert form.manifest["spec"]["env"] == [{"name": "B"}, {"name": "C", "value": "c"}]
    form.refresh().remove("spec.env[1]").add("spec.env").type("spec.env[1].name", "D")
    assert form.manifest["spec"]["env"] == [{"name": "B"}, {"name": "D"}]


@pytest.mark.integration
def test_launch_is_off_until_no_field_has_an_error(open_form, quick_world):
    form = open_form().type("metadata.name", "My Run").type("spec.cluster.trainer.gpus", "many")
    form.type("spec.model.name", "")
    assert form.fields["spec.cluster.trainer.gpus"].faults == ['must be a whole number; got "many"']
    assert form.fields["spec.model.name"].faults == ["required, but missing"]
    assert "lower-case" in form.fields["metadata.name"].faults[0]
    assert not form.view.can_launch
    assert not form.view.valid
    with pytest.raises(UserError, match="must be a whole number"):
        form.launch(local=False)

    form.type("metadata.name", "mine").type("spec.cluster.trainer.gpus", "8").type("spec.model.name", "org/model")
    assert "needs a claim" in form.fields["spec.storage.claimName"].faults[0]
    assert not form.view.can_launch
    assert form.view.valid
    assert form.type("spec.storage.claimName", "nrl-workspace").view.can_launch
    assert form.launch(local=False) == "research/mine"
    assert quick_world.created == [form.manifest]


def test_the_cluster_offers_values_and_says_whether_the_run_fits(open_form, quick_world):
    objects = {
        "localqueues.kueue.x-k8s.io": [named("team")],
        names.PROFILE_RESOURCE: [named("default", spec={"storage": {"claimName": "nrl-workspace"}})],
    }
    quick_world.change(raw={"/apis": apis(names.API_VERSION, "ray.io/v1", "kueue.x-k8s.io/v1beta2")}, objects=objects)
    form = open_form().type("spec.cluster.trainer.gpus", "4").type("spec.cluster.trainer.replicas", "3")
    assert form.fields["spec.cluster.trainer.gpuType"].options == ["NVIDIA-H100"]
    assert form.fields["spec.storage.claimName"].options == ["nrl-workspace"]
    assert form.lines("heading") == ["It takes 12 GPUs (3 × 4 trainer)"]
    assert form.lines("good") == ["It should fit in the namespace research now."]
    assert form.view.can_launch
    assert "too many nodes are busy" in form.type("spec.cluster.trainer.replicas", "4").lines("warning")[0]
    assert "the nodes hold 4 such pods, not 5" in form.type("spec.cluster.trainer.replicas", "5").lines("fault")[0]
    fields = form.show("Hardware").fields
    assert fields["spec.queue"].options == ["team"]
    assert fields["spec.profile"].options == ["default"]


def test_gpu_types_come_from_the_label_that_a_profile_names(open_form, quick_world):
    label = "cloud.google.com/gke-accelerator"
    nodes = [
        node("a", "NVIDIA-H100", 8),
        node("b", gpus=1) | {"metadata": {"name": "b", "labels": {label: "nvidia-l4"}}},
    ]
    quick_world.change(
        objects={"nodes": nodes, names.PROFILE_RESOURCE: [named("default", spec={"gpuTypeLabel": label})]}
    )
    assert open_form().fields["spec.cluster.trainer.gpuType"].options == ["NVIDIA-H100", "nvidia-l4"]


def test_the_cluster_is_not_asked_at_each_keystroke(open_form, quick_world):
    form = open_form().edit("type", "spec.storage.claimName", text="nrl-workspace")
    assert form.refresh(typing=True).lines("quiet") == ["Checking whether it fits…"]
    assert form.refresh().lines("good") == ["It should fit in the namespace research now."]
    assert form.edit("type", "metadata.name", text="other").refresh(typing=True).lines("good")


def test_without_a_cluster_it_says_so_and_still_builds(open_form, no_cluster):
    form = open_form()
    assert "kubectl is not on PATH" in form.lines("quiet")[0]
    assert not form.view.can_launch
    assert validate_document(form.manifest)[1] == []


def test_a_file_that_cannot_load_leaves_the_form_as_it_was(open_form, no_cluster, tmp_path):
    form = open_form().type("metadata.name", "mine")
    with pytest.raises(UserError, match=r"spec\.modle: unknown field"):
        form.load(path=f"'{write_manifest(tmp_path / 'a b.yaml', manifest(modle=1))}'")
    assert form.manifest["metadata"]["name"] == "mine"


def test_an_upload_and_a_copied_run_take_the_folder_of_the_form(open_form, no_cluster, tmp_path):
    (tmp_path / "project").mkdir()
    form = open_form().load(path=str(write_manifest(tmp_path / "project/base.yaml", manifest())))
    form.load(path="upload.yaml", content=base64.b64encode(b"extends: base.yaml\nspec: {project: a}"))
    assert form.manifest == manifest(project="a")
    form.load(copied=form.context.add_form_state(loading.from_run(manifest("copy"), tmp_path)))
    assert form.manifest == manifest("copy")
    assert form.view.footnotes[0].text.endswith(f"start from {tmp_path / 'project'}")


def preview_has_ended(form):
    return all(line.tone == "problem" for line in form.refresh().view.preview.lines)


@pytest.mark.slow
def test_rows_are_previewed_as_the_model_sees_them(open_form, no_cluster, project):
    form = open_form().type("spec.model.name", f"{project}/model").type("spec.data.train.path", f"{project}/sums.jsonl")
    form.show("Rollout").type("spec.rollout.maxNewTokens", "8").show("Data")  # The tiny model has little room.
    form.start_preview()
    until("the rows", lambda: preview_has_ended(form), 300, every=0.5)
    assert form.view.preview.lines == []
    assert "│ <s>u:0+0?</s>a:" in form.view.preview.output
    assert form.type("spec.data.train.path", "missing.jsonl").view.preview.output == ""
    form.start_preview()
    until("the error", lambda: preview_has_ended(form), 300, every=0.5)
    assert "missing.jsonl" in form.view.preview.lines[0].text
