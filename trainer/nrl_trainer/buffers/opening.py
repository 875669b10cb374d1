"""Opens the buffer that a spec asks for."""

from collections.abc import Sequence
from pathlib import Path

from nrl_api.errors import UserError
from nrl_api.spec.algorithm import Algorithm
from nrl_api.spec.root import TrainingSpec
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.buffers.buffer import BufferWriter, ExperienceBuffer
from nrl_trainer.buffers.files import FileStore
from nrl_trainer.buffers.store import BufferStore
from nrl_trainer.experience import Group


def require_comparable(groups: Sequence[Group], algorithm: Algorithm) -> None:
    if any(len(group.episodes) < algorithm.min_group_size for group in groups):
        raise UserError(
            f"spec.algorithm: the advantage {algorithm.advantage} compares a prompt's replies, but the buffer has only "
            "one to each; use reinforce++ or ppo, or generate with a groupSize of 2 or more"
        )


def open_buffer(spec: TrainingSpec, directory: RunDirectory, name: str, uid: str | None) -> ExperienceBuffer | None:
    """None for the kind `memory`. Touches nothing yet."""
    wanted = spec.buffer
    if wanted.kind == "memory":
        return None
    # A buffer in the run directory moves with it, so its path cannot say whose it is.
    elsewhere = wanted.path or wanted.url or wanted.url_variable
    key = uid or (str(directory.path.resolve()) if elsewhere else ".")
    return ExperienceBuffer(_store(spec, directory), BufferWriter(name, key, directory))


def _store(spec: TrainingSpec, directory: RunDirectory) -> BufferStore:
    wanted = spec.buffer
    if wanted.kind == "files":
        return FileStore(_path(wanted.path, directory.path / "buffer"))
    from nrl_trainer.buffers import databases, sql

    database: databases.Database
    if wanted.url or wanted.url_variable:
        database = databases.ServerDatabase(wanted)
    elif fs.on_disk(file := _path(wanted.path, directory.path / "buffer.sqlite")):
        database = databases.SqliteDatabase(file)
    else:
        raise UserError(
            f"spec.buffer.path: SQLite cannot be in the object store at {directory.path}; "
            "use kind: files, a url, or a path on a volume"
        )
    return sql.SqlStore(database, wanted.name or "default")


def _path(given: str | None, default: Path) -> Path:
    path = fs.to_path(given) if given else default
    return path.absolute() if fs.on_disk(path) else path
