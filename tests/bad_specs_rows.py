"""As `bad_specs`, for the columns of a data set."""

BAD_SPECS = [
    (
        {"data": {"train": {"columns": {"text": "body", "prompt": "title"}}}},
        "spec.data.train.columns.text",
        "give it alone",
    ),
]
