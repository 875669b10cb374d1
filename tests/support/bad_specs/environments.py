"""Bad specs that concern an environment, or generated rows."""

GYM = {"kind": "reasoning-gym", "name": "chain_sum"}
IMAGE = {"kind": "openenv", "image": "example.com/game:1"}

BAD_SPECS = [
    ({"environment": {"kind": "verifiers", "image": "example.com/tasks:1"}}, "spec.environment.name", "required"),
    ({"environment": {"kind": "openenv"}}, "spec.environment.name", "required"),
    ({"environment": IMAGE | {"packages": ["emoji"]}}, "spec.environment.name", "required"),
    ({"environment": GYM | {"port": 80}}, "spec.environment.port", "only for an image"),
    ({"environment": GYM | {"renderer": "qwen3"}}, "spec.environment.renderer", "only for the kind verifiers"),
    ({"environment": GYM, "data": {"train": {"path": "builtin:environment"}}}, "spec.data.train.rows", "give it if"),
    ({"data": {"train": {"path": "sums.jsonl", "rows": 5}}}, "spec.data.train.rows", "not otherwise"),
    ({"data": {"train": {"path": "builtin:counting", "rows": 5}}}, "spec.data.train.rows", "not otherwise"),
    ({"data": {"train": {"firstRow": 5}}}, "spec.data.train.firstRow", "needs rows"),
    ({"data": {"train": {"path": "sums:row", "rows": 5, "split": "test"}}}, "spec.data.train.split", "Hugging Face"),
]
