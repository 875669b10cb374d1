"""The libraries that a run needs, and the versions of them that nrl was made for."""

import re
import sys
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from nrl_api.spec.data import BUILTIN, JSONL_SUFFIXES
from nrl_api.spec.root import Spec, TrainingSpec
from nrl_api.storage.code_folder import PACKAGES

_PIN = re.compile(r"([\w.-]+)(?:\[[\w,]+\])?(==|>=)([\w.]+)\s*;.*extra == .trainer.")


@dataclass(frozen=True)
class Library:
    name: str  # Its distribution's.
    module: str
    absent: str = ""  # What to say then, if there is more to do than to install it.
    internals: bool = False  # Whether we use more of it than its public interface.

    def folder(self) -> Path | None:
        """Without importing it."""
        try:
            found = find_spec(self.module)
        except ModuleNotFoundError:
            return None
        return Path(found.origin).parent if found and found.origin else None

    def version(self) -> str | None:
        return next((found.version for found in metadata.distributions(name=self.name)), None)

    def is_fork(self, spec: Spec) -> bool:
        """A frozen copy keeps its folder's name."""
        folder = self.folder()
        forks = (spec.code.libraries if spec.code else None) or ()
        parts = set(folder.parts if folder else ())
        return not parts & {"site-packages", "dist-packages"} and any(Path(f).resolve().name in parts for f in forks)

    def is_chosen(self, spec: Spec) -> bool:
        packages = (spec.code.packages if spec.code else None) or ()
        names = (re.split(r"[^\w.-]", package.strip())[0] for package in packages)
        folder = self.folder()  # A URL does not say what it installs.
        if folder and f"/{PACKAGES}/{sys.implementation.cache_tag}/" in str(folder):
            return True
        return self.is_fork(spec) or self.name in (re.sub(r"[-_.]+", "-", name).lower() for name in names)


@dataclass(frozen=True)
class Pin:
    relation: str
    version: str

    def admits(self, version: str) -> bool:
        """A build's own mark, as in 2.13.0+cu130, makes no other version."""
        found = _release(version)
        wanted = _release(self.version)
        return found == wanted if self.relation == "==" else found >= wanted


RAY = Library("ray", "ray", "Ray is not usable, since it is not installed; install ray[default]")
TORCH = Library("torch", "torch")
TRANSFORMERS = Library("transformers", "transformers", internals=True)
DATASETS = Library("datasets", "datasets")
MATH_VERIFY = Library("math-verify", "math_verify")
VLLM = Library("vllm", "vllm", "spec.rollout.engine: vllm is not installed here; use transformers", internals=True)
MEGATRON = Library(
    "megatron-core",
    "megatron.core",
    "spec.training.backend: megatron-core is not installed here; it needs Linux and Python 3.12, so use those or fsdp",
    internals=True,
)
TRANSFORMER_ENGINE = Library(
    "transformer-engine",
    "transformer_engine",
    "spec.training.parallelism.context: with megatron it needs Transformer Engine, which is not installed here; "
    "use the CUDA image, or fsdp",
)


def needed(spec: Spec) -> list[Library]:
    if not isinstance(spec, TrainingSpec):
        return [RAY]
    paths = [each.path for each in spec.data.sets.values()]
    megatron = spec.training.backend == "megatron"
    some = {
        DATASETS: not all(p.startswith(BUILTIN) or p.endswith(JSONL_SUFFIXES) or Path(p).is_file() for p in paths),
        MATH_VERIFY: any(reward.name == "math" for rewards in spec.reward_lists.values() for reward in rewards),
        VLLM: spec.rollout.engine == "vllm" and spec.has_engines,
        MEGATRON: megatron,
        TRANSFORMER_ENGINE: megatron and spec.training.parallelism.context > 1,
    }
    return [RAY, TORCH, TRANSFORMERS, *(library for library, wanted in some.items() if wanted)]


def pins() -> dict[str, Pin]:
    """Empty where nrl is on the path without being installed."""
    lines = next((found.requires for found in metadata.distributions(name="nrl")), None) or ()
    return {match[1]: Pin(match[2], match[3]) for line in lines if (match := _PIN.match(line))}


def _release(version: str) -> list[int]:
    numbers = [int(part) for part in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]
    return numbers + [0] * (4 - len(numbers))
