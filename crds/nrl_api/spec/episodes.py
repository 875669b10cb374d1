"""The rules for workflows, environments and sandboxes, which are checked on the whole spec."""

from nrl_api.schema.cel import ValidationRule, all_have, among, given, some_has, unused

WORKFLOW_FIELDS = ("workflow", "environment")  # The fields that say how a row becomes an episode of several turns.
HAS_EPISODES = (
    given(*WORKFLOW_FIELDS) | some_has("data.mixture", *WORKFLOW_FIELDS) | some_has("data.eval", *WORKFLOW_FIELDS)
)
HAS_REWARDS = given("rewards") | some_has("data.mixture", "rewards") | some_has("data.eval", "rewards")
_PLAYS_TRAINING_ROWS = given("data.train") | (given("data.mixture") & ~all_have("data.mixture", *WORKFLOW_FIELDS))
_PLAYS_EVALUATION_ROWS = given("data.eval") & ~all_have("data.eval", *WORKFLOW_FIELDS)
_EACH_SET_HAS_ITS_OWN = given("data.mixture", "data.eval") & ~_PLAYS_TRAINING_ROWS & ~_PLAYS_EVALUATION_ROWS

SPEC_RULES = (
    ValidationRule("environment", given("environment") & given("workflow"), "give it or workflow, not both"),
    *(
        unused(field, _EACH_SET_HAS_ITS_OWN, "would play nothing, since each set has its own")
        for field in WORKFLOW_FIELDS
    ),
    ValidationRule(
        "data.overlong",
        among("data.overlong", "truncate-left") & HAS_EPISODES,
        "a workflow gets a row's whole messages, which truncate-left cannot cut; use drop",
    ),
    unused("cluster.episodes", ~HAS_EPISODES, "the run has no workflow or environment to run there; remove it"),
    unused("sandbox", ~HAS_EPISODES & ~HAS_REWARDS, "the run has no workflow or reward to use it; remove it"),
)
