"""Whether this Python has what a run needs. Imports nothing heavy by itself, since torch may be the broken thing."""

import importlib
import logging
import platform
import shutil
import sys

from nrl_api import __version__
from nrl_api.errors import SetupError, one_line
from nrl_api.spec.root import Spec
from nrl_trainer.node_checks import subprocesses
from nrl_trainer.preflight import libraries
from nrl_trainer.preflight.findings import Findings
from nrl_trainer.preflight.libraries import DATASETS, MATH_VERIFY, MEGATRON, RAY, TORCH, TRANSFORMERS, VLLM, Library

log = logging.getLogger(__name__)
_IMPORT_SECONDS = 600  # An image may be read from the network as it is used.
_NEEDS_A_DRIVER = ("libcuda.so", "Found no NVIDIA driver")


def check(spec: Spec, *, local: bool = False, thorough: bool = False) -> str:
    """Returns a line of versions, or raises all problems."""
    findings = Findings()
    image = ImageChecks(spec, findings, local=local)
    image.try_out(thorough=thorough)
    findings.raise_if_any()
    return image.versions()


class ImageChecks:
    def __init__(self, spec: Spec, findings: Findings, *, local: bool) -> None:
        """Looks at what is installed, which takes no time."""
        self._spec = spec
        self._findings = findings
        self._local = local
        self._needed = libraries.needed(spec)
        self._pins = libraries.pins()
        self._engine_has_gpus = bool((spec.cluster.rollout or spec.cluster.trainer).gpus)
        self.broken: set[Library] = set()
        self.deferred: set[Library] = set()
        for library in self._needed:
            if library.folder():
                self._compare(library)
            else:
                self._refuse(library, library.absent or f"{library.name} is not installed; {self._install(library)}")

    def has(self, *wanted: Library) -> bool:
        return all(library in self._needed and library not in self.broken for library in wanted)

    def try_out(self, *, thorough: bool) -> None:
        """Imports what the loop will anyway. To be `thorough` is to import what only the workers do, too."""
        if self.has(RAY):
            self._try_ray(thorough=thorough)
        if self.has(TORCH) and self._imports(TORCH, "torch") and self._spec.cluster.gpus:
            self._try_cuda()
        if self.has(TORCH, TRANSFORMERS):
            self._imports(TRANSFORMERS, "nrl_trainer.models.pretrained")  # transformers loads its parts only on use.
        for library, code in self._workers_imports().items() if thorough else ():
            if self.has(TORCH, TRANSFORMERS, library):
                self._imports_apart(library, code)

    def versions(self) -> str:
        found = [
            f"{each.name} {'(your fork)' if each.is_fork(self._spec) else each.version() or '(no version)'}"
            for each in self._needed
        ]
        if self.has(TORCH) and (cuda := sys.modules["torch"].version.cuda):
            found.append(f"CUDA {cuda}")
        return ", ".join([f"nrl {__version__}", f"Python {platform.python_version()}", *found])

    def _compare(self, library: Library) -> None:
        pin = self._pins.get(library.name)
        version = library.version()
        if not pin or not version or pin.admits(version):
            return
        found = f"{library.name} is {version}, and nrl was made for {library.name}{pin.relation}{pin.version}"
        if library is VLLM and not self._engine_has_gpus:  # Our CPU kernels refuse any other.
            self._report(f"{found}, the only one that runs on CPUs; {self._install(library)}, or use transformers")
        elif library.internals and not library.is_chosen(self._spec):
            risk = f"to try this one anyway, add {library.name}=={version} to spec.code.packages"
            self._report(f"{found}, whose internals it uses; {self._install(library)}, or {risk}")
        else:
            log.warning("%s", found)

    def _try_ray(self, *, thorough: bool) -> None:
        """A local run needs neither Ray's command nor its Jobs API."""
        if not self._imports(RAY, "ray") or self._local:
            return
        if not (command := shutil.which("ray")):
            self._report("Ray is not usable, since the command ray is not on PATH; add its folder to the image's PATH")
        elif thorough and (failure := subprocesses.run([[command, "--version"]], _IMPORT_SECONDS)):
            log.error("%s", failure.output)
            self._report(f"Ray is not usable, since the command ray fails: {failure.reason}; {self._install(RAY)}")
        try:
            importlib.import_module("ray.dashboard.optional_deps")  # As Ray tells a whole install from a minimal one.
        except Exception as error:  # noqa: BLE001 - a broken library can raise anything
            self._report(f"Ray is not usable without its Jobs API: {_text(error)}; {self._install(RAY)}", error)

    def _try_cuda(self) -> None:
        """Needs no GPU."""
        import torch

        way_out = "install a CUDA build" if self._local else "set spec.image to a CUDA image"
        if not torch.backends.cuda.is_built():
            self._report(f"the run has GPUs, and torch {torch.__version__} was built without CUDA; {way_out}")
            return
        try:
            if not torch.backends.cudnn.version():
                self._report(f"the run has GPUs, and torch was built without cuDNN; {way_out}")
        except RuntimeError as error:
            self._report(f"torch cannot use cuDNN: {_text(error)}; install the cuDNN that torch requires", error)

    def _workers_imports(self) -> dict[Library, str]:
        vllm = "from vllm import LLM; import nrl_trainer.engines.vllm.weight_transfer"
        if not self._engine_has_gpus:
            vllm = f"from nrl_trainer.engines.vllm import cpu; cpu.install(); {vllm}"
        # Transformer Engine cannot be imported without a driver, so it is left to the ranks.
        before = "import sys; sys.modules['transformer_engine'] = None"
        if not self._spec.cluster.trainer.gpus:
            before = "from nrl_trainer.backends.megatron import cpu; cpu.install()"
        return {
            DATASETS: "import datasets",
            MATH_VERIFY: "import math_verify",
            VLLM: vllm,
            MEGATRON: f"{before}; import nrl_trainer.backends.megatron.backend",
        }

    def _imports(self, library: Library, module: str) -> bool:
        try:
            importlib.import_module(module)
        except Exception as error:  # noqa: BLE001 - a broken library can raise anything
            self._refuse(library, self._unimportable(library, _text(error)), error)
        return self.has(library)

    def _imports_apart(self, library: Library, code: str) -> None:
        if not (failure := subprocesses.run([[*subprocesses.PYTHON, "-c", code]], _IMPORT_SECONDS)):
            return
        if self._spec.cluster.gpus and any(words in failure.reason for words in _NEEDS_A_DRIVER):
            log.info("%s cannot be imported without a GPU, so the workers will check it", library.name)
            self.deferred.add(library)
        else:
            log.error("%s", failure.output)
            self._refuse(library, self._unimportable(library, failure.reason))

    def _unimportable(self, library: Library, reason: str) -> str:
        if library.is_chosen(self._spec):
            return f"spec.code: your {library.name} cannot be imported: {reason}; mend it, or choose another"
        what = "Ray is not usable, since it" if library is RAY else library.name
        return f"{what} cannot be imported: {reason}; {self._install(library)}"

    def _install(self, library: Library) -> str:
        pin = self._pins.get(library.name)
        name = "ray[default]" if library is RAY else library.name
        return f"install {name}{pin.relation + pin.version if pin else ''}{'' if self._local else ' into the image'}"

    def _refuse(self, library: Library, problem: str, cause: Exception | None = None) -> None:
        self.broken.add(library)
        self._report(problem, cause)

    def _report(self, problem: str, cause: Exception | None = None) -> None:
        error = SetupError(problem)
        error.__cause__ = cause
        self._findings.add(error)


def _text(error: Exception) -> str:
    return one_line(f"{type(error).__name__}: {error}", 400)
