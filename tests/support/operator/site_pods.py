"""Every kind of pod that a run has, as the builders give it."""

import json

from nrl_api.rlprofile import ProfileSpec
from nrl_api.status import Reader
from nrl_operator.manifests import objects, services
from nrl_operator.manifests.inputs import Owner, Site
from tests.support.bad_specs.sites import SANDBOX
from tests.support.common import spec

OWNER = Owner("ns", "run", "uid-12345678")
EVERY_ROLE = {"cluster": {"trainer": {"gpus": 8}, "rewards": {}}, "services": [SANDBOX]}
BUCKET = {"claimName": None, "uri": "s3://bucket/team"}


def site_with(profile=None, **values):
    return Site.model_validate(values).with_profile(ProfileSpec.model_validate(profile or {}))


def ray_groups(site, run, **estimates):
    cluster = objects.ray_cluster(OWNER, site.profile.fill(run), site, 1, "token", **estimates)["spec"]
    return {"head": cluster["headGroupSpec"]} | {group["groupName"]: group for group in cluster["workerGroupSpecs"]}


def all_pods(site=None, **changes):
    """Returns the templates by role, with `uploader` for a reader pod that writes."""
    site = site or Site()
    run = site.profile.fill(spec(EVERY_ROLE, **changes))
    reader = Reader.model_validate_json(json.dumps(site.reader.document()))  # As the plugin reads it from the status.
    pods = {role: group["template"] for role, group in ray_groups(site, run).items()}
    pods["preflight"] = objects.preflight_pod(OWNER, run, site, 1)
    pods["service"] = services.template(OWNER, run, site, run.services[0])
    pods["reader"] = objects.reader_pod(OWNER, run.document(), reader)
    pods["uploader"] = objects.reader_pod(OWNER, run.document(), reader, writing=True)
    return pods


def containers(pod):
    return {
        container["name"]: container
        for field in ("containers", "initContainers")
        for container in pod["spec"].get(field, ())
    }


def variables(container):
    return {variable["name"]: variable.get("value", variable.get("valueFrom")) for variable in container.get("env", ())}
