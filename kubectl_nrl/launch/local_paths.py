"""What a manifest names on this machine."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from kubectl_nrl.manifest.loading import Manifest
from nrl_api.errors import UserError
from nrl_api.spec.code import Code
from nrl_api.spec.pods import STORAGE_PATH
from nrl_api.spec.root import Spec
from nrl_api.storage import data_paths
from nrl_api.storage.code_folder import import_root

_BUFFER = "spec.buffer.path"


@dataclass(frozen=True)
class LocalData:
    field: str
    base: Path  # The file, the folder, or where a glob starts.
    pattern: str

    def files(self) -> dict[str, Path]:
        """By their names from `base`."""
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
    project: bool  # Whether the run's code is in the manifest's folder.
    modules: list[Path]  # The files there without which it cannot start.
    data: dict[str, LocalData]  # The data sets and the chat template, by their paths in the manifest.
    libraries: dict[int, Path]  # By their places in `code.libraries`.

    @classmethod
    def of(cls, manifest: Manifest) -> "LocalPaths":
        spec = manifest.run.spec
        code = manifest.run.spec.code or Code()
        names = dict.fromkeys(name.partition(":")[0] for name in spec.functions.values())
        paths = [name.replace(".", "/") + end for name in names for end in (".py", "/__init__.py")]
        paths += [word for word in spec.entrypoint or () if word.endswith((".py", ".sh")) and _is_below(word)]
        elsewhere = bool(code.git or code.path)
        modules = [file for path in paths if not elsewhere and (file := local_path(manifest, path)) and file.is_file()]
        libraries = {index: _library(manifest, path) for index, path in enumerate(code.libraries or ())}
        return cls(
            project=bool(modules or (spec.entrypoint and not elsewhere)),
            modules=modules,
            data=_local_data(manifest),
            libraries={index: folder for index, folder in libraries.items() if folder},
        )


def local_path(manifest: Manifest, path: str) -> Path | None:
    """A path into a volume of the pods means that volume, whatever this machine has there."""
    volumes = [STORAGE_PATH, *(mount.mount_path for mount in manifest.run.spec.mounts or ())]
    if any(PurePosixPath(path).is_relative_to(volume) for volume in volumes):
        return None
    return manifest.folder / path if os.path.exists(manifest.folder / path) else None  # noqa: PTH110 - this never raises


def weights_and_buffers(spec: Spec) -> dict[str, str]:
    """The paths, or hub ids, of what is never frozen, by their fields."""
    paths = {
        "spec.model.name": spec.model and spec.model.name,
        "spec.algorithm.critic.model": spec.algorithm.critic and spec.algorithm.critic.model,
        **{f"spec.auxiliaryModels[{at}].model": each.model for at, each in enumerate(spec.auxiliary_models or ())},
        "spec.resumeFrom.path": spec.resume_from and spec.resume_from.path,
        "spec.evaluation.run": spec.evaluation.run,
        _BUFFER: spec.buffer.path,
    }
    return {field: path for field, path in paths.items() if isinstance(path, str)}


def _local_data(manifest: Manifest) -> dict[str, LocalData]:
    data = manifest.run.spec.data
    found: dict[str, LocalData] = {}
    for field, source in data.sets.items() if data else ():
        start, pattern = data_paths.split(source.path)
        if (base := local_path(manifest, start)) and (not pattern or data_paths.exists(base, pattern)):
            found.setdefault(source.path, LocalData(f"spec.data.{field}.path", base, pattern))
    model = manifest.run.spec.model
    if model and (template := model.chat_template_file) and (file := local_path(manifest, template)):
        found.setdefault(template, LocalData("spec.model.chatTemplate", file, ""))
    return found


def _is_below(path: str) -> bool:
    return not PurePosixPath(path).is_absolute() and ".." not in PurePosixPath(path).parts


def _library(manifest: Manifest, path: str) -> Path | None:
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


def cluster_obstacles(manifest: Manifest) -> list[str]:
    """The pods would look in vain for weights beside the manifest."""
    spec = manifest.run.spec
    found = spec.cluster_errors()
    for field, path in weights_and_buffers(spec).items():
        relative = not (PurePosixPath(path).is_absolute() or "://" in path)
        if relative and field != _BUFFER and local_path(manifest, path):  # The spec has refused such a buffer.
            found.append(
                f"{field}: {path} is on this machine, and launch uploads no weights; use --local, "
                f"or copy it to the storage and name it by its path under {STORAGE_PATH}"
            )
    return found
