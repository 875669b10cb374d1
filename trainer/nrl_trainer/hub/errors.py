"""Explains why the hub does not give a model or a data set, and what to do about it."""

from contextlib import suppress
from pathlib import Path

from nrl_api.errors import nearest
from nrl_trainer.failures import cause_chain
from nrl_trainer.hub.client import Repository

_TOKEN_HINT = "set HF_TOKEN from a Secret in spec.env (in your shell, for --local)"


def explain_refusal(error: BaseException, name: str) -> str | None:
    """Returns a message for a wrong name or a lack of access, or None for any other error, such as an outage."""
    from huggingface_hub import constants, errors, get_token

    causes = list(cause_chain(error))

    def caused_by(*error_types: type) -> bool:
        return any(isinstance(cause, error_types) for cause in causes)

    statuses = {cause.response.status_code for cause in causes if isinstance(cause, errors.HfHubHTTPError)}
    path_hint = similar_path_hint(name)
    if caused_by(errors.HFValidationError):
        return f"{name} is neither a path here nor a hub id such as org/name{path_hint}"
    is_not_cached = caused_by(ConnectionError, errors.LocalEntryNotFoundError, errors.RevisionResolutionError)
    if constants.HF_HUB_OFFLINE and is_not_cached:
        hint = path_hint or "; unset it, or fill the cache"
        return f"{name} is neither a path here nor in the hub's cache, and HF_HUB_OFFLINE is set{hint}"
    if not statuses & {401, 403} and not caused_by(errors.RepositoryNotFoundError):
        return None

    if not get_token():
        if caused_by(errors.GatedRepoError):
            return f"{name} is gated, and there is no token; accept its terms on the hub, and {_TOKEN_HINT}"
        hint = path_hint or f"; check the name, or if it is private, {_TOKEN_HINT}"
        return f"{name} is neither a path here nor public on the hub{hint}"
    if 401 in statuses:
        return f"the hub refuses the token for {name}; put a valid one in HF_TOKEN"
    if caused_by(errors.GatedRepoError):
        return f"{name} is gated, and the token's account has no access; ask for it on the hub"
    if 403 in statuses:
        return f"the token may not read {name}; give it that permission on the hub"
    hint = path_hint or "; check the name, and that the token may see it"
    return f"{name} is neither a path here nor on the hub{hint}"


def explain_missing_revision(error: BaseException, repository: Repository, pinned_commit: str | None) -> str | None:
    """Returns a message if the hub has the repository, but not the revision or the pinned commit. Otherwise None."""
    from huggingface_hub.errors import RevisionNotFoundError

    if not any(isinstance(cause, RevisionNotFoundError) for cause in cause_chain(error)):
        return None
    name = repository.name
    if pinned_commit and pinned_commit != repository.revision:
        return f"{name} no longer has the commit {pinned_commit}, which the run began with; name another revision"
    return f"{name} has no revision {repository.revision or 'main'}; name one of its branches, tags or commits"


def similar_path_hint(path: str) -> str:
    """Returns the end of a message about a missing path, which is empty unless its folder has a name like it."""
    missing = Path(path)
    with suppress(OSError):
        siblings = [entry.name for entry in missing.parent.iterdir()]
        if missing.name not in siblings and (similar := nearest(missing.name, siblings)):
            return f"; did you mean {missing.with_name(similar)}?"
    return ""
