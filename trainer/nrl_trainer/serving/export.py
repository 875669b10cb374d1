"""Writes a checkpoint as a Hugging Face model: to a folder, to a bucket, or to the hub."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from nrl_api.errors import UserError, one_line
from nrl_api.protocol.serving import ExportRequest
from nrl_api.storage import fs
from nrl_trainer.checkpointing.conversion import write_model
from nrl_trainer.serving.held_checkpoint import held_checkpoint


def export(request: ExportRequest) -> str:
    """Exports the checkpoint, and returns a sentence that says where it is."""
    with held_checkpoint(request.run_directory, request.checkpoint) as (run, stored):
        subject = f"step {stored.step} of {run.record.name}"
        target: AbstractContextManager[Path]
        if request.repository:
            target = _to_hub(request.repository, f"Add {subject}", public=request.public)
        else:
            assert request.destination
            target = _to_storage(fs.to_path(request.destination))
        with target as folder:
            dtype = write_model(run, stored, folder, request.dtype)
    place = f"the hub's {request.repository}" if request.repository else request.destination
    return f"Exported {subject} to {place}, in {dtype}"


@contextmanager
def _to_storage(destination: Path) -> Iterator[Path]:
    """Yields a folder to fill. Its files then go to `destination`, which is no model until all are there."""
    if fs.size(destination) is not None if fs.on_disk(destination) else fs.names(destination):
        raise UserError(f"--to: {destination} exists; choose a new place")
    if not fs.on_disk(destination):
        with tempfile.TemporaryDirectory(prefix="nrl-") as scratch:
            yield Path(scratch)
            for name in sorted(fs.sizes(Path(scratch)), key=lambda name: name == "config.json"):
                fs.copy_in(Path(scratch, name), destination / name)
        return
    temporary = destination.with_name(f"{destination.name}.{secrets.token_hex(4)}{fs.PARTIAL_SUFFIX}")
    temporary.mkdir(parents=True)
    try:
        yield temporary
        temporary.rename(destination)
    finally:
        fs.remove(temporary)


@contextmanager
def _to_hub(repository: str, commit_message: str, *, public: bool) -> Iterator[Path]:
    """Yields a folder to fill, which then becomes one commit. The repository comes first, to try the token early."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token

    if not get_token():
        raise UserError("--hub: there is no token; name a Secret with HF_TOKEN in --token-secret (or set it, locally)")
    api = HfApi()
    with _explaining_hub_errors(repository):
        api.create_repo(repository, private=not public, exist_ok=True)
        if not public and not api.model_info(repository).private:
            raise UserError(f"--hub: {repository} is public; add --public, or name another repository")
        old_names = api.list_repo_files(repository)
    with tempfile.TemporaryDirectory(prefix="nrl-") as scratch:
        yield Path(scratch)
        new_names = sorted(fs.sizes(Path(scratch)))
        additions = [CommitOperationAdd(name, Path(scratch, name)) for name in new_names]
        # transformers would prefer an earlier model's single file to the new numbered ones.
        deletions = [CommitOperationDelete(name) for name in old_names if _is_weights(name) and name not in new_names]
        with _explaining_hub_errors(repository):
            api.create_commit(repository, [*additions, *deletions], commit_message=commit_message)


def _is_weights(name: str) -> bool:
    return name.startswith(("model.safetensors", "adapter/adapter_")) or Path(name).match("model-*-of-*.safetensors")


@contextmanager
def _explaining_hub_errors(repository: str) -> Iterator[None]:
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    try:
        yield
    except HFValidationError:
        raise UserError(f"--hub: {repository} is no hub id; write it as org/name") from None
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):
            raise UserError(f"--hub: the token may not write to {repository}; use one that has that right") from None
        raise UserError(one_line(f"--hub: cannot push to {repository}: {error}", 400)) from None
