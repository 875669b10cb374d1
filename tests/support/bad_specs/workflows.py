"""Bad specs that concern a workflow."""

BAD_SPECS = [
    ({"workflow": {"name": "solve"}}, "spec.workflow.name", "module:function"),
    ({"workflow": {"name": "a:b", "maxTurns": 0}}, "spec.workflow.maxTurns", "1"),
    ({"workflow": {"name": "a:b", "timeoutSeconds": 0}}, "spec.workflow.timeoutSeconds", "1"),
    ({"workflow": {"name": "a:b", "retries": 11}}, "spec.workflow.retries", "10"),
    ({"workflow": {"name": "a:b", "concurrency": 5000}}, "spec.workflow.concurrency", "4096"),
    ({"workflow": {}}, "spec.workflow.name", "or else tools"),
    ({"workflow": {"name": "a:b", "tools": ["shell"]}}, "spec.workflow.tools", "chooses its tools itself"),
    ({"workflow": {"tools": ["shell"], "args": {"a": 1}}}, "spec.workflow.args", "needs name"),
    ({"workflow": {"tools": ["shell"]}, "rewards": None}, "spec.rewards", "required for RL"),
    ({"cluster": {"episodes": {"replicas": 2}}}, "spec.cluster.episodes", "no workflow or environment"),
    (
        {
            "workflow": {"name": "a:b"},
            "data": {"train": None, "mixture": [{"name": "a", "path": "org/a", "workflow": {"name": "a:c"}}]},
        },
        "spec.workflow",
        "each set has its own",
    ),
]
