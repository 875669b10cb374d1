"""The chart, as Helm renders it."""

import json

import yaml

from e2e.cluster import tools
from e2e.cluster.shell import run
from tests.support.common import CHECKOUT

CHART = CHECKOUT / "charts/nrl"


def template(chart=CHART, **values):
    tools.clients()
    text = run("helm", "template", "nrl", chart, "--namespace=nrl-system", "--values=-", data=json.dumps(values))
    return list(filter(None, yaml.safe_load_all(text)))


def of_kind(kind, objects):
    return {document["metadata"]["name"]: document for document in objects if document["kind"] == kind}
