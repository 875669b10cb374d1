"""Bad specs that concern monitors and projects."""

from tests.support.common import PROGRAM

BAD_SPECS = [
    (
        {"monitors": {"mlflow": {"url": "https://me:word@mlflow.example"}}},
        "spec.monitors.mlflow.url",
        "no user or password",
    ),
    ({"monitors": {"mlflow": {"url": "mlflow.example:5000"}}}, "spec.monitors.mlflow.url", "an http:// or https://"),
    ({"monitors": {"wandb": {"entity": "team/project"}}}, "spec.monitors.wandb.entity", "letters, digits"),
    ({"monitors": {"tensorbord": {}}}, "spec.monitors.tensorbord", "did you mean tensorboard?"),
    (PROGRAM | {"monitors": {"tensorboard": {}}}, "spec.monitors", "only our trainer reads this"),
    ({"project": "my project"}, "spec.project", "letters, digits"),
]
