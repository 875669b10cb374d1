"""Of data sets and their columns."""

BAD_SPECS = [
    (
        {"data": {"train": {"columns": {"text": "body", "prompt": "title"}}}},
        "spec.data.train.columns.text",
        "give it alone",
    ),
]
