"""What a manifest names on this machine."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from kubectl_nrl.manifest import Manifest
from nrl_api.code import Code
from nrl_api.code_folder import import_root
from nrl_api.errors import UserError
from nrl_api.pods import STORAGE_PATH


@dataclass(frozen=True)
class Needs:
    project: bool  # Whether the run's code is in the manifest's folder.
    modules: list[Path]  # The files there without which it cannot start.
    data: Path | None
    libraries: dict[int, Path]  # By their places in `code.libraries`.

    @classmethod
    def of(cls, manifest: Manifest) -> "Needs":
        spec, code = manifest.run.spec, manifest.run.spec.code or Code()
        names = [reward.name.partition(":")[0] for reward in spec.rewards or () if ":" in reward.name]
        paths = [name.replace(".", "/") + end for name in names for end in (".py", "/__init__.py")]
        paths += [word for word in spec.entrypoint or () if word.endswith((".py", ".sh")) and _is_below(word)]
        elsewhere = bool(code.git or code.path)
        modules = [file for path in paths if not elsewhere and (file := here(manifest, path)) and file.is_file()]
        libraries = {index: _library(manifest, path) for index, path in enumerate(code.libraries or ())}
        return cls(
            project=bool(modules or (spec.entrypoint and not elsewhere)),
            modules=modules,
            data=here(manifest, spec.data.train.path) if spec.data else None,
            libraries={index: folder for index, folder in libraries.items() if folder},
        )


def here(manifest: Manifest, path: str) -> Path | None:
    """A path into a volume of the pods means that volume, whatever this machine has there."""
    volumes = [STORAGE_PATH, *(mount.mount_path for mount in manifest.run.spec.mounts or ())]
    if any(PurePosixPath(path).is_relative_to(volume) for volume in volumes):
        return None
    return manifest.folder / path if os.path.exists(manifest.folder / path) else None  # noqa: PTH110 - this never raises


def _is_below(path: str) -> bool:
    return not PurePosixPath(path).is_absolute() and ".." not in PurePosixPath(path).parts


def _library(manifest: Manifest, path: str) -> Path | None:
    folder = here(manifest, os.path.expanduser(path))  # noqa: PTH111 - this never raises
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
    paths = {
        "spec.model.name": spec.model and spec.model.name,
        "spec.resumeFrom.path": spec.resume_from and spec.resume_from.path,
    }
    return spec.cluster_obstacles() + [
        f"{name}: {path} is on this machine, and launch uploads no weights; use --local, "
        "or copy it to the storage and name it by its path under /workspace"
        for name, path in paths.items()
        if isinstance(path, str) and not os.path.isabs(path) and here(manifest, path)  # noqa: PTH117 - this never raises
    ]
