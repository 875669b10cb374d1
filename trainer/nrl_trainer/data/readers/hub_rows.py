"""Loads a data set from the hub, at the commit to which the run is pinned."""

from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_api.spec.data import DataSet
from nrl_trainer.hub import errors
from nrl_trainer.hub.client import COMMIT, HubClient, HubOutage, Repository


def load(source: DataSet, field: str, client: HubClient) -> Any:
    """Returns the split as a `datasets.Dataset`. An error names the field of the manifest that is at fault."""
    import datasets  # The import takes seconds, which a run on files need not pay.
    from huggingface_hub.errors import RevisionResolutionError

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would call a host other than the hub or its mirror.
    repository = Repository("dataset", source.path, source.revision)
    where = f"spec.data.{field}"
    try:
        return client.request(repository, lambda: _download_and_pin(source, repository, client))
    except HubOutage as error:
        raise UserError(f"{where}: cannot load {source.path}: {error}") from error
    except (OSError, ValueError, RevisionResolutionError, datasets.exceptions.DatasetsError) as error:
        if problem := errors.explain_missing_revision(error, repository, client.commit_of(repository)):
            raise UserError(f"{where}.revision: {problem}") from None
        if problem := errors.explain_refusal(error, source.path):
            raise UserError(f"{where}.path: {problem}") from None
        raise UserError(one_line(f"{where}: cannot load {source.path}: {error}", 400)) from error


def _download_and_pin(source: DataSet, repository: Repository, client: HubClient) -> Any:
    import datasets
    from huggingface_hub import constants, resolve_revision

    commit = client.commit_of(repository)
    # Offline, the cache of `datasets` may be all there is, and it knows no branches.
    if not commit and (source.revision or not constants.HF_HUB_OFFLINE):
        commit = resolve_revision(source.path, repo_type="dataset", revision=source.revision).resolved
    builder = datasets.load_dataset_builder(source.path, source.subset, revision=commit)
    # When it cannot reach the hub, `datasets` takes whichever commit it has cached last.
    if commit and builder.hash != commit:
        raise ConnectionError(f"the hub cannot be reached, and the cache does not have the commit {commit}")
    builder.download_and_prepare()
    dataset = builder.as_dataset(split=source.split or "train")
    if COMMIT.fullmatch(builder.hash or ""):
        client.pin(repository, builder.hash)
    return dataset
