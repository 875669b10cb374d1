"""The chart and the pins."""

import os
import re
import sys
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from e2e.cluster import tools
from e2e.cluster.shell import CommandFailed, run
from kubectl_nrl.doctor.rights import RIGHTS_BY_VERB
from nrl_api import __version__
from nrl_operator.__main__ import Settings
from nrl_operator.manifests.inputs import Site
from tests.support.chart import CHART, of_kind, template
from tests.support.common import CHECKOUT, PLUGIN


def settings(**values):
    (deployment,) = (document for document in template(**values) if document["kind"] == "Deployment")
    variable = deployment["spec"]["template"]["spec"]["containers"][0]["env"][0]
    return Settings.model_validate_json(variable["value"])


def test_the_charts_defaults_are_those_that_render_assumes():
    assert settings().site.document() == Site().document()
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_image_values():
    site = settings(images={"registry": "r.example/x", "tag": "2", "trainerCpu": "own", "pullSecrets": ["key"]}).site
    assert (site.cuda_image, site.cpu_image, site.image_pull_secrets) == (
        "r.example/x/nrl-trainer:2-cuda",
        "own",
        ["key"],
    )


def test_the_quick_start_can_be_turned_off():
    assert (settings().site.quick_start, settings(runs={"quickStart": False}).site.quick_start) == (True, False)


def test_watching_some_namespaces_grants_nothing_cluster_wide_but_to_read_profiles_and_nodes():
    objects = template(watchNamespaces=["a", "b"], crds={"install": False})
    assert not of_kind("CustomResourceDefinition", objects)
    bound = [binding["roleRef"]["name"] for binding in of_kind("ClusterRoleBinding", objects).values()]
    rules = [rule for role in bound for rule in of_kind("ClusterRole", objects)[role]["rules"]]
    assert sorted((rule["resources"], rule.get("resourceNames"), rule["verbs"]) for rule in rules) == [
        (["namespaces"], ["kube-system"], ["get"]),
        (["nodes"], None, ["list", "watch"]),
        (["rlprofiles"], None, ["get", "list", "watch"]),
    ]
    assert {document["metadata"]["namespace"] for document in objects if document["kind"] == "RoleBinding"} == {
        "a",
        "b",
        "nrl-system",
    }


def test_a_mistyped_value_is_refused():
    with pytest.raises(CommandFailed, match="registy"):
        template(images={"registy": "x"})


@pytest.mark.parametrize("file", ["dev", "operator", "trainer", "cuda"])
def test_the_pins_satisfy_pyproject_and_hold_no_address(file):
    text = (CHECKOUT / f"requirements/{file}.txt").read_text()
    pins = dict(re.findall(r"^([\w.-]+)==(\S+)", text, re.MULTILINE))
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = [items for extra, items in project["optional-dependencies"].items() if file in (extra, "dev")]
    if file == "cuda":
        lines = (CHECKOUT / "requirements/cuda.in").read_text().splitlines()
        extras = [project["optional-dependencies"]["trainer"], [line for line in lines if not line.startswith("#")]]
    own = {f"nrl[{extra}]": items for extra, items in project["optional-dependencies"].items()}
    named = (requirement for items in extras for item in items for requirement in own.get(item, [item]))
    for wanted in map(Requirement, [*project["dependencies"], *named]):
        assert pins[wanted.name] in wanted.specifier, "run `make pins`"
    assert "://" not in text


def test_the_editor_role_has_what_every_verb_needs_and_nobody_gets_it_unasked():
    editor = of_kind("ClusterRole", template())["nrl-editor"]
    granted = {
        (verb, ".".join(filter(None, [resource, *rule["apiGroups"]])))
        for rule in editor["rules"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }
    assert {right for needs in RIGHTS_BY_VERB.values() for right in needs} <= granted
    assert not any("secrets" in resource for _, resource in granted)
    assert "aggregate" not in str(editor["metadata"])
    assert "aggregate-to-edit" in str(of_kind("ClusterRole", template(rbac={"aggregate": True}))["nrl-editor"])


def test_the_manual_lists_what_every_verb_needs():
    page = (CHECKOUT / "docs/isolation.md").read_text()
    rows = re.findall(r"^\| (`.+`) \| (.+) \|$", page.partition("## What each verb needs")[2], re.MULTILINE)
    listed = {
        verb: {(word, part.split()[0]) for part in rights.split("; ") for word in part.partition(": ")[2].split(", ")}
        for verbs, rights in rows
        for verb in re.findall("`(.+?)`", verbs)
    }
    short = {
        verb: {(word, f"{kind.removesuffix('.nrl.dev')}:") for word, kind in needs}
        for verb, needs in RIGHTS_BY_VERB.items()
    }
    assert listed == short


def test_only_several_replicas_use_a_lease():
    assert (settings().lease, settings(operator={"replicas": 2}).lease) == (None, "nrl-operator")


def test_a_release_is_checked_and_packaged(tmp_path):
    assert run(CHECKOUT / "scripts/version.sh", f"v{__version__}") == f"number={__version__}\n"
    with pytest.raises(CommandFailed, match="the tag is v99"):
        run(CHECKOUT / "scripts/version.sh", "v99")
    tools.clients()
    path = {"PATH": f"{PLUGIN.parent}:{os.environ['PATH']}", "UV_NO_BUILD_ISOLATION": "1", "UV_PYTHON": sys.executable}
    run(CHECKOUT / "scripts/package.sh", "r.example/x", tmp_path, env=path)
    assert settings(chart=tmp_path / f"nrl-{__version__}.tgz").site.cpu_image.startswith("r.example/x/nrl-trainer:")
    assert (tmp_path / f"nrl-{__version__}-py3-none-any.whl").is_file()
