"""Finds the code, data and weights that a manifest names on this machine."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from kubectl_nrl.manifest.loading import Manifest
from nrl_api.errors import UserError
from nrl_api.spec.code import Code
from nrl_api.spec.environment_servers import servers
from nrl_api.spec.pods import STORAGE_PATH
from nrl_api.spec.root import Spec
from nrl_api.storage import data_paths
from nrl_api.storage.code_folder import import_root

_BUFFER_FIELD = "spec.buffer.path"


@dataclass(frozen=True)
class LocalData:
    """A data set or a chat template on this machine."""

    field: str  # The manifest's field that names it.
    base: Path  # The file, the folder, or where a glob starts.
    pattern: str  # The rest of a glob, or else empty.

    def files(self) -> dict[str, Path]:
        """Returns its files, by their names relative to `base`. It is an error if it has none."""
        try:
            files = {name: self.base / name for name in data_paths.list_files(self.base, self.pattern)}
            for file in files.values():
                file.stat()  # A link may lead nowhere.
        except OSError as error:
            raise UserError(f"{self.field}: cannot read {error.filename}: {error.strerror}") from None
        if not files or not all(file.is_file() for file in files.values()):
            raise UserError(f"{self.field}: {self.base / self.pattern} is no file, and holds none")
        return files


@dataclass(frozen=True)
class LocalPaths:
    """The code and the data that a run needs from this machine."""

    uses_project: bool  # Whether the run's code is in the manifest's folder.
    modules: list[Path]  # The files there without which it cannot start.
    data: dict[str, LocalData]  # The data sets and the chat template, by their paths in the manifest.
    libraries: dict[int, Path]  # By their indexes in `code.libraries`.

    @classmethod
    def of(cls, manifest: Manifest) -> "LocalPaths":
        spec = manifest.run.spec
        code = spec.code or Code()
        code_is_elsewhere = bool(code.git or code.path)
        modules = [] if code_is_elsewhere else _local_modules(manifest)
        libraries = {index: _local_library(manifest, path) for index, path in enumerate(code.libraries or ())}
        return cls(
            uses_project=bool(modules or (spec.entrypoint and not code_is_elsewhere)),
            modules=modules,
            data=_local_data(manifest),
            libraries={index: folder for index, folder in libraries.items() if folder},
        )


def local_path(manifest: Manifest, path: str) -> Path | None:
    """Returns what a manifest's path means on this machine, or None if there is nothing.

    A path into a volume of the pods means that volume, whatever this machine has there.
    """
    volumes = [STORAGE_PATH, *(mount.mount_path for mount in manifest.run.spec.mounts or ())]
    if any(PurePosixPath(path).is_relative_to(volume) for volume in volumes):
        return None
    full_path = manifest.folder / path
    return full_path if os.path.exists(full_path) else None  # noqa: PTH110 - this never raises


def weights_and_buffers(spec: Spec) -> dict[str, str]:
    """Returns the paths or hub ids of what never goes into a snapshot, by their fields."""
    from_run = spec.model.from_run if spec.model else None
    auxiliary_models = enumerate(spec.auxiliary_models or ())
    paths = {
        "spec.model.name": spec.model.name if spec.model and not from_run else None,
        "spec.model.fromRun.name": from_run.name if from_run and not from_run.names_a_run else None,
        "spec.model.tokenizer": spec.model and spec.model.tokenizer,
        "spec.algorithm.critic.model": spec.algorithm.critic and spec.algorithm.critic.model,
        **{f"spec.auxiliaryModels[{index}].model": auxiliary.model for index, auxiliary in auxiliary_models},
        "spec.resumeFrom.path": spec.resume_from and spec.resume_from.path,
        "spec.evaluation.run": spec.evaluation.run,
        _BUFFER_FIELD: spec.buffer.path,
    }
    return {field: path for field, path in paths.items() if isinstance(path, str)}


def cluster_errors(manifest: Manifest) -> list[str]:
    """Returns why the run cannot start on a cluster: the spec's own reasons, and weights beside the manifest."""
    spec = manifest.run.spec
    errors = spec.cluster_errors()
    for field, path in weights_and_buffers(spec).items():
        if field == _BUFFER_FIELD:  # The spec has refused a relative buffer already.
            continue
        is_relative = not PurePosixPath(path).is_absolute() and "://" not in path
        if is_relative and local_path(manifest, path):
            errors.append(
                f"{field}: {path} is on this machine, and launch uploads no weights; use --local, "
                f"or copy it to the storage and name it by its path under {STORAGE_PATH}"
            )
    return errors


def _local_modules(manifest: Manifest) -> list[Path]:
    """Returns the files in the manifest's folder that hold the run's functions, or that its entrypoint names."""
    spec = manifest.run.spec
    candidates = []
    modules = [function.partition(":")[0] for function in spec.functions.values()]
    modules += [module for server in servers(spec) if (module := server.environment.module)]
    for module in dict.fromkeys(modules):
        stem = module.replace(".", "/")
        candidates += [f"{stem}.py", f"{stem}/__init__.py"]
    candidates += [word for word in spec.entrypoint or () if word.endswith((".py", ".sh")) and _stays_inside(word)]
    files = [local_path(manifest, candidate) for candidate in candidates]
    return [file for file in files if file and file.is_file()]


def _stays_inside(path: str) -> bool:
    return not PurePosixPath(path).is_absolute() and ".." not in PurePosixPath(path).parts


def _local_data(manifest: Manifest) -> dict[str, LocalData]:
    spec = manifest.run.spec
    data_sets = spec.data.sets if spec.data else {}
    local_data: dict[str, LocalData] = {}
    for field, source in data_sets.items():
        start, pattern = data_paths.split(source.path)
        base = local_path(manifest, start)
        if base and (not pattern or data_paths.exists(base, pattern)):
            local_data.setdefault(source.path, LocalData(f"spec.data.{field}.path", base, pattern))
    template = spec.model.chat_template_file if spec.model else None
    if template and (file := local_path(manifest, template)):
        local_data.setdefault(template, LocalData("spec.model.chatTemplate", file, ""))
    return local_data


def _local_library(manifest: Manifest, path: str) -> Path | None:
    """Returns the library's folder, or None for an absolute path that only the pods have."""
    folder = local_path(manifest, os.path.expanduser(path))  # noqa: PTH111 - this never raises
    if not folder and PurePosixPath(path).is_absolute():
        return None
    if not folder or not folder.is_dir():
        raise UserError(f"spec.code.libraries: there is no folder {path} from {manifest.folder}")
    folder = folder.resolve()
    modules = (file for pattern in ("*.py", "*/*.py", "*/*/__init__.py") for file in import_root(folder).glob(pattern))
    if not any(modules):
        raise UserError(f"spec.code.libraries: {folder} holds no Python package; name a package or its checkout")
    return folder
