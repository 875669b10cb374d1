"""Opens the buffer that a spec asks for."""

from collections.abc import Sequence
from pathlib import Path

from nrl_api.errors import UserError
from nrl_api.spec.algorithm import Algorithm
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.buffers.buffer import BufferWriter, ExperienceBuffer
from nrl_trainer.buffers.files import FileStore
from nrl_trainer.buffers.store import BufferStore
from nrl_trainer.experience import Group


def require_comparable(groups: Sequence[Group], algorithm: Algorithm) -> None:
    """Refuses groups from a buffer that are too small for the algorithm's advantage."""
    if any(len(group.episodes) < algorithm.min_group_size for group in groups):
        raise UserError(
            f"spec.algorithm: the advantage {algorithm.advantage} compares a prompt's completions, but the buffer has "
            "only one to each; use reinforce++ or ppo, or generate with a groupSize of 2 or more"
        )


def open_buffer(spec: TrainingSpec, directory: RunDirectory, name: str, uid: str | None) -> ExperienceBuffer | None:
    """Returns the run's buffer, or None for the kind `memory`. It reads and writes nothing yet."""
    settings = spec.buffer
    if settings.kind == "memory":
        return None
    # A buffer in the run directory moves with it, so its path cannot say whose it is.
    is_outside_run_directory = settings.path or settings.url or settings.url_variable
    writer_key = uid or (str(directory.path.resolve()) if is_outside_run_directory else ".")
    return ExperienceBuffer(_open_store(spec, directory), BufferWriter(name, writer_key, directory))


def _open_store(spec: TrainingSpec, directory: RunDirectory) -> BufferStore:
    settings = spec.buffer
    if settings.kind == "files":
        return FileStore(_resolve_path(settings.path, directory.path / "buffer"))
    from nrl_trainer.buffers import databases, sql

    database: databases.Database
    if settings.url or settings.url_variable:
        database = databases.ServerDatabase(settings)
    elif fs.on_disk(file := _resolve_path(settings.path, directory.path / "buffer.sqlite")):
        database = databases.SqliteDatabase(file)
    else:
        raise UserError(
            f"spec.buffer.path: SQLite cannot be in the object store at {directory.path}; "
            "use kind: files, a url, or a path on a volume"
        )
    return sql.SqlStore(database, settings.name or "default")


def _resolve_path(configured: str | None, default: Path) -> Path:
    path = fs.to_path(configured) if configured else default
    return path.absolute() if fs.on_disk(path) else path
