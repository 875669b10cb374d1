"""What each monitor needs installed."""

from importlib.util import find_spec

from nrl_api.errors import SetupError
from nrl_api.spec.root import Spec

_DISTRIBUTIONS = {"tensorboard": "tensorboard", "wandb": "wandb", "mlflow": "mlflow-skinny"}


def require_libraries(spec: Spec) -> None:
    """Raises if the library of a monitor in the spec is not installed. It imports none of them."""
    problems = [
        f"spec.monitors.{name}: {_DISTRIBUTIONS[name]} is not installed here; add it to the image or to code.packages"
        for name in (spec.monitors.names if spec.monitors else ())
        if not find_spec(name)
    ]
    if problems:
        raise SetupError(*problems)
