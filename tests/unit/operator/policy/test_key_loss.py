"""A run whose pods have a token from another key, and one whose Secret is gone."""

from dataclasses import replace

import pytest

from nrl_operator.manifests import objects
from nrl_operator.manifests.inputs import Site
from nrl_operator.policy.decide import decide
from nrl_operator.policy.observed import Action, ClusterState
from tests.support.common import spec
from tests.support.operator.situations import (
    CLUSTER,
    CREATE,
    CREATING,
    DELETE,
    GONE,
    HEAD,
    NEW,
    NO_RETRIES,
    RUNNING,
    SILENT,
    WORKER,
    after,
    look,
)

OLD_PODS = replace(CLUSTER, token_secret="run-token-old")


def test_a_cluster_shows_which_token_it_was_made_with():
    cluster = objects.ray_cluster(NEW.owner, spec(), Site(), 1, "token")
    cluster["metadata"]["uid"] = "cluster-1"
    assert ClusterState.of(cluster).token_secret == objects.token_secret(NEW.owner, "token")["metadata"]["name"]


@pytest.mark.parametrize(
    ("before", "cluster"),
    [(RUNNING, OLD_PODS), (CREATING, OLD_PODS), (CREATING, replace(OLD_PODS, suspended=True))],
    ids=["training", "starting", "queued"],
)
def test_a_new_key_costs_one_free_restart_on_new_pods(before, cluster):
    locked_out = replace(before, spec=NO_RETRIES, cluster=cluster, token_secret="run-token-new", **SILENT)
    recovering = after(locked_out)
    assert recovering.status.attempts[-1].cause == "KeyReplaced"
    assert decide(recovering).action is DELETE

    restart = look(recovering, **GONE)
    assert restart.action is CREATE
    assert restart.status.attempts[-1].cluster == 2
    assert restart.status.retries.infrastructure == 0


def test_the_same_key_changes_nothing():
    assert look(RUNNING, cluster=OLD_PODS, token_secret="run-token-old").status == RUNNING.status


def test_a_deleted_secret_is_made_again_for_the_pod_that_needs_it():
    problem = 'CreateContainerConfigError: secret "{}" not found'
    for secret, action in (("run-token-old", Action.RESTORE_TOKEN), ("hub-token", None)):
        pods = HEAD, replace(WORKER, ready=False, problem=problem.format(secret))
        assert look(CREATING, cluster=OLD_PODS, pods=pods, token_secret="run-token-old").action is action
