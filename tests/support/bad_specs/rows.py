"""Bad specs that concern data sets and their columns."""

BAD_SPECS = [
    ({"data": {"train": {"path": "a.jsonl", "revision": "v1"}}}, "spec.data.train.revision", "only a Hugging Face"),
    (
        {"data": {"train": {"columns": {"text": "body", "prompt": "title"}}}},
        "spec.data.train.columns.text",
        "give it alone",
    ),
    (
        {"data": {"train": {"promptTemplate": "{title} {body}", "columns": {"prompt": "title"}}}},
        "spec.data.train.promptTemplate",
        "give only one of them",
    ),
]
