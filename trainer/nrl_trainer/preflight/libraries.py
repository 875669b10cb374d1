"""The libraries that a run needs, and the versions of them that nrl was made for."""

import re
import sys
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from nrl_api.spec.data import BUILTIN, JSONL_SUFFIXES
from nrl_api.spec.root import Spec
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage.code_folder import PACKAGES

_PIN = re.compile(r"([\w.-]+)(?:\[[\w,]+\])?(==|>=)([\w.]+)\s*;.*extra == .trainer.")


@dataclass(frozen=True)
class Library:
    """A package that a run may need. No method imports it."""

    name: str  # The name of its distribution.
    module: str
    absent_message: str = ""  # What to say if it is missing, when there is more to do than to install it.
    uses_internals: bool = False  # Whether we use more of it than its public interface.

    def folder(self) -> Path | None:
        """Returns the folder that it would be imported from, or None if it is not installed."""
        try:
            module_spec = find_spec(self.module)
        except ModuleNotFoundError:
            return None
        return Path(module_spec.origin).parent if module_spec and module_spec.origin else None

    def version(self) -> str | None:
        return next((distribution.version for distribution in metadata.distributions(name=self.name)), None)

    def is_fork(self, spec: Spec) -> bool:
        """Whether it comes from `spec.code.libraries`. That shows in its path, since a copy keeps its folder's name."""
        folder = self.folder()
        forks = (spec.code.libraries if spec.code else None) or ()
        path_parts = set(folder.parts if folder else ())
        if path_parts & {"site-packages", "dist-packages"}:
            return False
        return any(Path(fork).resolve().name in path_parts for fork in forks)

    def is_user_chosen(self, spec: Spec) -> bool:
        """Whether the user has chosen this version, as a fork or in `spec.code.packages`."""
        folder = self.folder()  # A URL among the packages does not say what it installs.
        if folder and f"/{PACKAGES}/{sys.implementation.cache_tag}/" in str(folder):
            return True
        packages = (spec.code.packages if spec.code else None) or ()
        return self.is_fork(spec) or self.name in map(_distribution_name, packages)


@dataclass(frozen=True)
class Pin:
    """One of nrl's own requirements, such as `==2.13.0` or `>=5.2`."""

    relation: str
    version: str

    def admits(self, version: str) -> bool:
        """Whether the version meets the requirement. A build's suffix, as in 2.13.0+cu130, is ignored."""
        installed = _release_numbers(version)
        required = _release_numbers(self.version)
        return installed == required if self.relation == "==" else installed >= required


RAY = Library("ray", "ray", "Ray is not usable, since it is not installed; install ray[default]")
TORCH = Library("torch", "torch")
TRANSFORMERS = Library("transformers", "transformers", uses_internals=True)
DATASETS = Library("datasets", "datasets")
MATH_VERIFY = Library("math-verify", "math_verify")
VLLM = Library("vllm", "vllm", "spec.rollout.engine: vllm is not installed here; use transformers", uses_internals=True)
MEGATRON = Library(
    "megatron-core",
    "megatron.core",
    "spec.training.backend: megatron-core is not installed here; it needs Linux and Python 3.12, so use those or fsdp",
    uses_internals=True,
)
TRANSFORMER_ENGINE = Library(
    "transformer-engine",
    "transformer_engine",
    "spec.training.parallelism.context: with megatron it needs Transformer Engine, which is not installed here; "
    "use the CUDA image, or fsdp",
)


def needed(spec: Spec) -> list[Library]:
    """Returns the libraries that this run needs."""
    if not isinstance(spec, TrainingSpec):
        return [RAY]
    paths = [data_set.path for data_set in spec.data.sets.values() if not data_set.rows]
    megatron = spec.training.backend == "megatron"
    optional = {
        DATASETS: any(map(_may_need_datasets, paths)),
        MATH_VERIFY: any(reward.name == "math" for rewards in spec.reward_lists.values() for reward in rewards),
        VLLM: spec.rollout.engine == "vllm" and spec.has_engines,
        MEGATRON: megatron,
        TRANSFORMER_ENGINE: megatron and spec.training.parallelism.context > 1,
    }
    return [RAY, TORCH, TRANSFORMERS, *(library for library, is_needed in optional.items() if is_needed)]


def pins() -> dict[str, Pin]:
    """Returns the trainer's requirements by name. There are none if nrl is on the path without being installed."""
    lines = next((distribution.requires for distribution in metadata.distributions(name="nrl")), None) or ()
    return {match[1]: Pin(match[2], match[3]) for line in lines if (match := _PIN.match(line))}


def _distribution_name(requirement: str) -> str:
    """Returns the normalized name in a requirement such as `Megatron_Core==0.1`."""
    name = re.split(r"[^\w.-]", requirement.strip())[0]
    return re.sub(r"[-_.]+", "-", name).lower()


def _may_need_datasets(path: str) -> bool:
    return not (path.startswith(BUILTIN) or path.endswith(JSONL_SUFFIXES) or Path(path).is_file())


def _release_numbers(version: str) -> list[int]:
    numbers = [int(part) for part in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]
    return numbers + [0] * (4 - len(numbers))
