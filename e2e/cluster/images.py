"""The cluster's images. Each is tagged with a hash of what goes into it, so it is built and loaded only once."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from e2e.cluster.shell import CHECKOUT

_HERE = Path(__file__).parent
_PACKAGES = ("crds/nrl_api", "operator/nrl_operator", "trainer/nrl_pod", "trainer/nrl_trainer", "kubectl_nrl")


@dataclass(frozen=True)
class ContainerImage:
    """An image that is built from a Dockerfile and a context."""

    name: str
    dockerfile: Path
    context: Path
    tag: str

    @classmethod
    def of(cls, name: str, dockerfile: Path, context: Path, inputs: Iterable[Path] = ()) -> "ContainerImage":
        """Returns an image whose tag is a hash of its Dockerfile and of `inputs`."""
        digest = hashlib.sha256()
        for path in (dockerfile, *sorted(inputs)):
            digest.update(path.name.encode() + path.read_bytes())
        return cls(name, dockerfile, context, digest.hexdigest()[:12])

    @property
    def reference(self) -> str:
        return f"localhost/{self.name}:{self.tag}"


def released(name: str) -> ContainerImage:
    """Returns one of images/, as users build it."""
    sources = [path for package in _PACKAGES for path in (CHECKOUT / package).rglob("*.py")]
    inputs = [CHECKOUT / "pyproject.toml", *(CHECKOUT / "requirements").iterdir(), *sources]
    return ContainerImage.of(f"nrl-{name}", CHECKOUT / "images" / f"{name}.Dockerfile", CHECKOUT, inputs)


def thin() -> ContainerImage:
    """Returns the image for runs that mount the checkout's .venv."""
    return ContainerImage.of("nrl-thin", _HERE / "thin.Dockerfile", _HERE)


def controller(folder: Path) -> ContainerImage:
    """Returns the image for the `manager` program in a folder."""
    return ContainerImage.of(folder.name, _HERE / "manager.Dockerfile", folder)


def as_root() -> ContainerImage:
    """Returns an image with Python whose user is root."""
    return ContainerImage.of("nrl-root", _HERE / "root.Dockerfile", _HERE)
