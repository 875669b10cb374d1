"""The form's page."""

import re

import pytest

from kubectl_nrl.form.fields import ROOT, SPEC, Kind
from kubectl_nrl.form.sheet import Sheet, check
from kubectl_nrl.manifest import load
from kubectl_nrl.ui.pages import build
from nrl_api import names, schema
from nrl_api.rewards import BUILT_IN
from nrl_api.rlrun import RLRun
from tests.plugin.doctor_world import apis, named
from tests.support import EXAMPLES, manifest, write_manifest

ESSENTIALS = {
    *("metadata.name", "spec.algorithm.name", "spec.model.name", "spec.data.train.path", "spec.data.train.subset"),
    *("spec.rewards", "spec.rewards[0].name", "spec.storage.claimName", "spec.storage.uri"),
    *(f"spec.cluster.trainer.{key}" for key in ("gpus", "replicas", "gpuType")),
}


def unfolded(field):
    """Every section on, and an item in every list, or one of each kind of reward."""
    if field.place[-1:] == ("rewards",) and field.kind is Kind.LIST:
        return [{"name": name} for name in (*BUILT_IN, "a:b")]
    if field.kind is Kind.LIST:
        return [unfolded(field / 0)]
    return {each.place[-1]: unfolded(each) for each in field.children if each.kind in (Kind.SECTION, Kind.LIST)}


def test_every_field_of_the_spec_can_be_reached(pages, no_cluster, tmp_path):
    page, reached = pages(), set()
    everything = unfolded(ROOT)
    ppo = {"name": "ppo", "sampling": "dynamic", "critic": {"model": "a"}, "expert": {}}
    for changes in (
        everything["spec"] | {"algorithm": ppo, "buffer": {"kind": "sql"}},
        {"algorithm": {"name": "dpo"}, "mode": "evaluate"},
        {"algorithm": {"importanceSampling": "icepop"}},
        {"algorithm": {"importanceSampling": "dppo"}},
        {"entrypoint": ["a"]},
    ):
        page.app.session_state["sheet"] = Sheet(everything | {"spec": changes}, tmp_path)
        page.app.session_state["edition"] += 1
        reached |= {re.sub(r"\[\d+\]", "[]", path) for path in page.all_fields()}
    fields = {path for path, node, _ in schema.fields(schema.schema_of(RLRun)) if "properties" not in node}
    assert len(fields) > 350
    assert fields - reached == {"apiVersion", "kind"}


def test_a_new_field_appears_with_its_description(pages, no_cluster, monkeypatch):
    new = {"type": "integer", "default": 3, "description": "Just added."}
    monkeypatch.setitem(schema.schema_of(RLRun)["properties"]["spec"]["properties"], "brandNew", new)
    widget = pages().draw(mode="Expert", tab="More").fields["spec.brandNew"]
    assert (widget.label, widget.placeholder, widget.help) == ("Brand new", "3", "Just added.\n\n`spec.brandNew`")


@pytest.mark.parametrize(
    "name", [name if name == "judge/run.yaml" else pytest.param(name, marks=pytest.mark.slow) for name in EXAMPLES]
)
def test_an_example_loads_and_can_also_be_typed_in(name, pages, no_cluster, tmp_path):
    run, page = load(str(EXAMPLES[name])).run, pages()
    page.app.text_input("path").set_value(str(EXAMPLES[name]))
    for each in page.tabs():
        assert check(each.manifest)[0].document() == run.document()
    written = page.manifest

    page = pages(file=write_manifest(tmp_path / "blank.yaml", {"apiVersion": names.API_VERSION, "kind": names.KIND}))
    tab_of = {field: tab for tab, fields in build.tabs().items() for field in fields}
    values = {ROOT / part / key: value for part in ("metadata", "spec") for key, value in written[part].items()}
    leading = [SPEC / key for key in ("entrypoint", "mode", "algorithm", "warmUp", "data", "rewards")]
    for field in sorted(values, key=lambda field: (*leading, field).index(field) if field in leading else len(leading)):
        page.draw(mode="Expert", tab=tab_of[field]).type_in(field, values[field])
    assert page.manifest == written


def test_a_beginner_sees_the_essentials_and_switching_loses_nothing(pages, no_cluster):
    page = pages()
    assert page.fields.keys() == ESSENTIALS
    page.set("metadata.name", " mine ").draw(mode="Expert", tab="Training").set("spec.training.learningRate", "3e-5")
    page.draw(mode="Beginner").set("spec.storage.claimName", "disk").set("spec.storage.claimName", "")
    assert page.fields.keys() == ESSENTIALS
    assert (page.manifest["metadata"], page.manifest["spec"]["training"]) == ({"name": "mine"}, {"learningRate": 3e-5})
    assert "storage" not in page.manifest["spec"]
    assert page.draw(mode="Expert", tab="Training").fields["spec.training.learningRate"].value == "3e-05"


def test_fields_follow_the_algorithm_and_the_reward(pages, no_cluster):
    page = pages().set("spec.rewards[0].name", "regex")
    assert page.faults_beside("spec.rewards[0].pattern") == ["required for regex"]
    assert "spec.algorithm.critic.learningRate" not in page.draw(mode="Expert", tab="Algorithm").fields
    assert "spec.algorithm.critic.learningRate" in page.set("spec.algorithm.name", "ppo").fields
    assert page.fields["spec.algorithm.groupSize"].placeholder == "1"
    shown = page.set("spec.algorithm.name", "dpo").all_fields()
    assert "spec.algorithm.beta" in shown
    assert not [path for path in shown if re.search("rollout|rewards|critic|groupSize", path)]
    assert not page.button("Launch locally").disabled


def test_a_box_that_is_ticked_and_cleared_again_follows_the_next_preset(pages, no_cluster):
    page = pages().draw(mode="Expert", tab="Algorithm")
    page.set("spec.algorithm.kl.inReward", True).set("spec.algorithm.kl.inReward", False)
    assert page.set("spec.algorithm.name", "ppo").manifest["spec"]["algorithm"] == {"name": "ppo"}


def test_items_are_added_and_removed(pages, no_cluster):
    page = pages().click("spec.rewards").set("spec.rewards[1].name", "length").click("spec.rewards[0]")
    assert page.manifest["spec"]["rewards"] == [{"name": "length"}]
    assert page.fields["spec.rewards[0].name"].value == "length"


def test_launch_is_off_until_no_field_has_an_error(pages, world):
    page = pages().set("metadata.name", "My Run").set("spec.cluster.trainer.gpus", "many").set("spec.model.name", "")
    assert page.faults_beside("spec.cluster.trainer.gpus") == ['must be a whole number; got "many"']
    assert page.faults_beside("spec.model.name") == ["required, but missing"]
    assert "lower-case" in page.faults_beside("metadata.name")[0]
    assert page.button("Launch").disabled
    assert page.button("Launch locally").disabled

    page.set("metadata.name", "mine").set("spec.cluster.trainer.gpus", "8").set("spec.model.name", "org/model")
    assert "needs a claim" in page.faults_beside("spec.storage.claimName")[0]
    assert (page.button("Launch").disabled, page.button("Launch locally").disabled) == (True, False)
    page.set("spec.storage.claimName", "nrl-workspace").click("Launch")
    assert world.created == [page.manifest]
    assert page.app.session_state["opened"] == "research/mine"


def test_the_cluster_is_on_offer_and_says_whether_the_run_fits(pages, world):
    objects = {
        "localqueues.kueue.x-k8s.io": [named("team")],
        names.PROFILE_RESOURCE: [named("default", spec={"storage": {"claimName": "nrl-workspace"}})],
    }
    world.change(raw={"/apis": apis(names.API_VERSION, "ray.io/v1", "kueue.x-k8s.io/v1beta2")}, objects=objects)
    page = pages().set("spec.cluster.trainer.gpus", "4").set("spec.cluster.trainer.replicas", "3")
    assert page.fields["spec.cluster.trainer.gpuType"].options == ["NVIDIA-H100"]
    assert page.fields["spec.storage.claimName"].options == ["nrl-workspace"]
    assert page.lines("heading") == ["It takes 12 GPUs (3 × 4 trainer)"]
    assert page.lines("good") == ["It should fit in the namespace research now."]
    assert not page.button("Launch").disabled
    assert "too many nodes are busy" in page.set("spec.cluster.trainer.replicas", "4").lines("warning")[0]
    assert "the nodes hold 4 such pods, not 5" in page.set("spec.cluster.trainer.replicas", "5").lines("fault")[0]
    fields = page.draw(mode="Expert", tab="Hardware").fields
    assert (fields["spec.queue"].options, fields["spec.profile"].options) == (["team"], ["default"])


def test_without_a_cluster_it_says_so_and_still_builds(pages, no_cluster):
    page = pages()
    assert "kubectl is not on PATH" in page.lines("quiet")[0]
    assert (page.button("Launch").disabled, page.app.get("download_button")[0].proto.disabled) == (True, False)
    assert check(page.manifest)[1] == []


def test_a_file_that_cannot_load_leaves_the_form_as_it_was(pages, no_cluster, tmp_path):
    page = pages().set("metadata.name", "mine")
    page.app.text_input("path").set_value(f"'{write_manifest(tmp_path / 'a b.yaml', manifest(modle=1))}'")
    assert "spec.modle: unknown field" in page.draw().lines("problem")[0]
    assert page.manifest["metadata"]["name"] == "mine"


@pytest.mark.slow
def test_rows_are_previewed_as_the_model_sees_them(pages, no_cluster, project):
    page = pages().set("spec.model.name", f"{project}/model").set("spec.data.train.path", f"{project}/sums.jsonl")
    page.click("Preview the data").app.session_state["preview"][1].process.wait()
    assert "│ <s>u:0+0?</s>a:" in page.draw().app.code[0].value
    assert len(page.set("spec.data.train.path", "missing.jsonl").app.code) == 1
    page.click("Preview the data").app.session_state["preview"][1].process.wait()
    assert "missing.jsonl" in page.draw().lines("problem")[0]
