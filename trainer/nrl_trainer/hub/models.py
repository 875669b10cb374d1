"""Fetches a model from the hub, at the commit to which the run is pinned."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub.errors import RevisionResolutionError

from nrl_api.errors import UserError, one_line
from nrl_api.spec.pods import READ_ONLY_CACHE_VARIABLE
from nrl_api.spec.training import Model
from nrl_trainer.hub import errors, weight_files
from nrl_trainer.hub.client import HubClient, HubOutage, Repository
from nrl_trainer.hub.file_patterns import CODE, patterns

T = TypeVar("T")


def repository_of(model: Model) -> Repository:
    return Repository("model", model.name, model.revision)


def fetch(model: Model, client: HubClient, *, weights: bool) -> Path:
    """Downloads a model, with or without its weights. Returns its folder in a cache, which is named for the commit."""
    repository = repository_of(model)
    code = bool(model.trust_remote_code)
    folder = request(
        repository, client, lambda: _download_snapshot(repository, client.commit_of(repository), weights, code)
    )
    client.pin(repository, folder.name)
    return folder


def request(repository: Repository, client: HubClient, call: Callable[[], T]) -> T:
    """Makes a request through the client, and turns its errors into ones that name the model's field."""
    try:
        return client.request(repository, call)
    except HubOutage as error:
        raise UserError(f"spec.model.name: cannot download {repository.name}: {error}") from error
    except (OSError, ValueError, RevisionResolutionError) as error:
        if problem := errors.explain_missing_revision(error, repository, client.commit_of(repository)):
            raise UserError(f"spec.model.revision: {problem}") from None
        if problem := errors.explain_refusal(error, repository.name):
            raise UserError(f"spec.model.name: {problem}") from None
        raise UserError(one_line(f"spec.model.name: cannot download {repository.name}: {error}", 400)) from error


def _download_snapshot(repository: Repository, commit: str | None, weights: bool, code: bool) -> Path:
    """Returns the model's folder in the read-only cache, if that has all of it, and else in this pod's own."""
    revision = commit or repository.revision
    if read_only_cache := os.environ.get(READ_ONLY_CACHE_VARIABLE):
        if not huggingface_hub.constants.HF_HUB_OFFLINE:  # The cache's idea of a branch may be old.
            revision = huggingface_hub.resolve_revision(repository.name, revision=revision).resolved
        if folder := _complete_snapshot_in(read_only_cache, repository.name, revision, code):
            return folder
    files = patterns(weights=weights, code=code)
    return Path(huggingface_hub.snapshot_download(repository.name, revision=revision, **files))


def _complete_snapshot_in(cache: str, name: str, revision: str | None, code: bool) -> Path | None:
    """Returns the model's folder in that cache, or None if it lacks a file."""
    with suppress(OSError, UserError):
        options = {"revision": revision, "cache_dir": cache, "local_files_only": True}
        folder = Path(huggingface_hub.snapshot_download(name, **options, **patterns(code=code)))
        weight_files.stored_shapes(folder)  # A cache that an older client has filled has no list of the files.
        if not code or any(folder.glob(CODE)):
            return folder
    return None
