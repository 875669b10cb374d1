"""A run whose pods have a token from another key, and one whose Secret is gone."""

from dataclasses import replace

import pytest

from nrl_operator.manifests import objects
from nrl_operator.manifests.inputs import Site
from nrl_operator.policy.actions import RestoreToken
from nrl_operator.policy.cluster_state import ClusterState
from nrl_operator.policy.decide import decide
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
    action_type,
    after,
    decide_with,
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
    assert action_type(decide(recovering)) is DELETE

    restart = decide_with(recovering, **GONE)
    assert action_type(restart) is CREATE
    assert restart.status.attempts[-1].cluster == 2
    assert restart.status.retries.infrastructure == 0


def test_the_same_key_changes_nothing():
    assert decide_with(RUNNING, cluster=OLD_PODS, token_secret="run-token-old").status == RUNNING.status


def test_a_deleted_secret_is_made_again_for_the_pod_that_needs_it():
    problem = 'CreateContainerConfigError: secret "{}" not found'
    for secret, action in (("run-token-old", RestoreToken), ("hub-token", None)):
        pods = HEAD, replace(WORKER, ready=False, problem=problem.format(secret))
        assert action_type(decide_with(CREATING, cluster=OLD_PODS, pods=pods, token_secret="run-token-old")) is action
