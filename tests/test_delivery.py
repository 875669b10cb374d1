"""The chart and the pins."""

import json
import re
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from e2e.cluster import tools
from e2e.cluster.shell import CommandFailed, run
from nrl_api import __version__
from nrl_operator.__main__ import Settings
from nrl_operator.manifests.inputs import Site
from tests.support import CHECKOUT

CHART = CHECKOUT / "charts/nrl"


def template(**values):
    tools.clients()
    text = run("helm", "template", "nrl", CHART, "--namespace=system", "--values=-", data=json.dumps(values))
    return list(filter(None, yaml.safe_load_all(text)))


def settings(**values):
    (deployment,) = (each for each in template(**values) if each["kind"] == "Deployment")
    (variable,) = deployment["spec"]["template"]["spec"]["containers"][0]["env"]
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


def test_watching_some_namespaces_grants_nothing_cluster_wide():
    objects = template(watchNamespaces=["a", "b"], crds={"install": False})
    assert not {"ClusterRoleBinding", "CustomResourceDefinition"} & {each["kind"] for each in objects}
    assert {each["metadata"]["namespace"] for each in objects if each["kind"] == "RoleBinding"} == {"a", "b", "system"}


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
    named = (each for items in extras for item in items for each in own.get(item, [item]))
    for wanted in map(Requirement, [*project["dependencies"], *named]):
        assert pins[wanted.name] in wanted.specifier, "run `make pins`"
    assert "://" not in text
