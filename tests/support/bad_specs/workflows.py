"""Bad specs that concern a workflow."""

BAD_SPECS = [
    ({"workflow": {"name": "solve"}}, "spec.workflow.name", "module:function"),
    ({"workflow": {"name": "a:b", "maxTurns": 0}}, "spec.workflow.maxTurns", "1"),
    ({"workflow": {"name": "a:b", "timeoutSeconds": 0}}, "spec.workflow.timeoutSeconds", "1"),
    ({"workflow": {"name": "a:b", "retries": 11}}, "spec.workflow.retries", "10"),
    ({"workflow": {"name": "a:b", "concurrency": 5000}}, "spec.workflow.concurrency", "4096"),
]
