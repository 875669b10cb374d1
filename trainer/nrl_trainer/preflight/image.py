"""Checks that this Python has the libraries that a run needs. Importing this module imports none of them."""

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
_MISSING_DRIVER_ERRORS = ("libcuda.so", "Found no NVIDIA driver")


def check(spec: Spec, *, local: bool = False, thorough: bool = False) -> str:
    """Checks the image alone. Returns a line of versions, or raises one error with all problems."""
    findings = Findings()
    image = ImageChecks(spec, findings, local=local)
    image.check_imports(thorough=thorough)
    findings.raise_if_any()
    return image.versions()


class ImageChecks:
    """Checks the libraries in two stages: at once what is installed, and in `check_imports` whether it works."""

    def __init__(self, spec: Spec, findings: Findings, *, local: bool) -> None:
        self._spec = spec
        self._findings = findings
        self._local = local
        self._needed = libraries.needed(spec)
        self._pins = libraries.pins()
        self._engine_has_gpus = bool((spec.cluster.rollout or spec.cluster.trainer).gpus)
        self.broken: set[Library] = set()
        self.deferred: set[Library] = set()  # These cannot be imported without a GPU, so the workers check them.
        for library in self._needed:
            if library.folder():
                self._check_version(library)
            else:
                problem = library.absent_message or f"{library.name} is not installed; {self._install_hint(library)}"
                self._mark_broken(library, problem)

    def has(self, *required: Library) -> bool:
        """Whether the run needs all of these, and none is known to be broken."""
        return all(library in self._needed and library not in self.broken for library in required)

    def check_imports(self, *, thorough: bool) -> None:
        """Imports what the driver will anyway. To be `thorough` is to import also what only the workers do."""
        if self.has(RAY):
            self._check_ray(thorough=thorough)
        if self.has(TORCH) and self._try_import(TORCH, "torch") and self._spec.cluster.gpus:
            self._check_cuda()
        if self.has(TORCH, TRANSFORMERS):
            self._try_import(TRANSFORMERS, "nrl_trainer.models.pretrained")  # transformers loads its parts only on use.
        if thorough:
            for library, code in self._worker_import_code().items():
                if self.has(TORCH, TRANSFORMERS, library):
                    self._try_import_in_subprocess(library, code)

    def versions(self) -> str:
        """Returns a line with the version of each library that the run needs."""
        versions = [f"nrl {__version__}", f"Python {platform.python_version()}"]
        for library in self._needed:
            version = "(your fork)" if library.is_fork(self._spec) else library.version()
            versions.append(f"{library.name} {version or '(no version)'}")
        if self.has(TORCH) and (cuda := sys.modules["torch"].version.cuda):
            versions.append(f"CUDA {cuda}")
        return ", ".join(versions)

    def _check_version(self, library: Library) -> None:
        pin = self._pins.get(library.name)
        version = library.version()
        if not pin or not version or pin.admits(version):
            return
        mismatch = f"{library.name} is {version}, and nrl was made for {library.name}{pin.relation}{pin.version}"
        hint = self._install_hint(library)
        if library is VLLM and not self._engine_has_gpus:  # Our CPU kernels refuse any other.
            self._report(f"{mismatch}, the only one that runs on CPUs; {hint}, or use transformers")
        elif library.uses_internals and not library.is_user_chosen(self._spec):
            risk = f"to try this one anyway, add {library.name}=={version} to spec.code.packages"
            self._report(f"{mismatch}, whose internals it uses; {hint}, or {risk}")
        else:
            log.warning("%s", mismatch)

    def _check_ray(self, *, thorough: bool) -> None:
        """Checks Ray, and in a pod also its command and its Jobs API, which a local run does not need."""
        if not self._try_import(RAY, "ray") or self._local:
            return
        hint = self._install_hint(RAY)
        command = shutil.which("ray")
        if not command:
            self._report("Ray is not usable, since the command ray is not on PATH; add its folder to the image's PATH")
        elif thorough and (failure := subprocesses.run([[command, "--version"]], _IMPORT_SECONDS)):
            log.error("%s", failure.output)
            self._report(f"Ray is not usable, since the command ray fails: {failure.reason}; {hint}")
        try:
            importlib.import_module("ray.dashboard.optional_deps")  # As Ray tells a full install from a minimal one.
        except Exception as error:  # noqa: BLE001 - a broken library can raise anything
            self._report(f"Ray is not usable without its Jobs API: {_error_text(error)}; {hint}", error)

    def _check_cuda(self) -> None:
        """Checks that torch was built for GPUs, which needs none."""
        import torch

        hint = "install a CUDA build" if self._local else "set spec.image to a CUDA image"
        if not torch.backends.cuda.is_built():
            self._report(f"the run has GPUs, and torch {torch.__version__} was built without CUDA; {hint}")
            return
        try:
            if not torch.backends.cudnn.version():
                self._report(f"the run has GPUs, and torch was built without cuDNN; {hint}")
        except RuntimeError as error:
            self._report(f"torch cannot use cuDNN: {_error_text(error)}; install the cuDNN that torch requires", error)

    def _worker_import_code(self) -> dict[Library, str]:
        """Returns, for each library that only workers use, a program that imports it as they would."""
        vllm = "from vllm import LLM; import nrl_trainer.engines.vllm.weight_transfer"
        if not self._engine_has_gpus:
            vllm = f"from nrl_trainer.engines.vllm.cpu import patches; patches.install(); {vllm}"
        # Transformer Engine cannot be imported without a driver, so it is left to the ranks.
        megatron_setup = "import sys; sys.modules['transformer_engine'] = None"
        if not self._spec.cluster.trainer.gpus:
            megatron_setup = "from nrl_trainer.backends.megatron import cpu; cpu.install()"
        return {
            DATASETS: "import datasets",
            MATH_VERIFY: "import math_verify",
            VLLM: vllm,
            MEGATRON: f"{megatron_setup}; import nrl_trainer.backends.megatron.backend",
        }

    def _try_import(self, library: Library, module: str) -> bool:
        try:
            importlib.import_module(module)
        except Exception as error:  # noqa: BLE001 - a broken library can raise anything
            self._mark_broken(library, self._import_problem(library, _error_text(error)), error)
        return self.has(library)

    def _try_import_in_subprocess(self, library: Library, code: str) -> None:
        failure = subprocesses.run([[*subprocesses.PYTHON, "-c", code]], _IMPORT_SECONDS)
        if not failure:
            return
        if self._spec.cluster.gpus and any(words in failure.reason for words in _MISSING_DRIVER_ERRORS):
            log.info("%s cannot be imported without a GPU, so the workers will check it", library.name)
            self.deferred.add(library)
        else:
            log.error("%s", failure.output)
            self._mark_broken(library, self._import_problem(library, failure.reason))

    def _import_problem(self, library: Library, reason: str) -> str:
        if library.is_user_chosen(self._spec):
            return f"spec.code: your {library.name} cannot be imported: {reason}; mend it, or choose another"
        subject = "Ray is not usable, since it" if library is RAY else library.name
        return f"{subject} cannot be imported: {reason}; {self._install_hint(library)}"

    def _install_hint(self, library: Library) -> str:
        pin = self._pins.get(library.name)
        name = "ray[default]" if library is RAY else library.name
        hint = f"install {name}{pin.relation}{pin.version}" if pin else f"install {name}"
        return hint if self._local else f"{hint} into the image"

    def _mark_broken(self, library: Library, problem: str, cause: Exception | None = None) -> None:
        self.broken.add(library)
        self._report(problem, cause)

    def _report(self, problem: str, cause: Exception | None = None) -> None:
        error = SetupError(problem)
        error.__cause__ = cause
        self._findings.add(error)


def _error_text(error: Exception) -> str:
    return one_line(f"{type(error).__name__}: {error}", 400)
