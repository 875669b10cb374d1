"""Says why a model or a data set is not to be had, and what to do about it."""

from contextlib import suppress
from pathlib import Path

from nrl_api.errors import nearest
from nrl_trainer.failures import cause_chain
from nrl_trainer.hub.client import Repository

_GIVE_TOKEN = "set HF_TOKEN from a Secret in spec.env (in your shell, for --local)"


def refusal(error: BaseException, name: str) -> str | None:
    """None if it is no refusal, as in an outage."""
    from huggingface_hub import constants, errors, get_token

    def came(*kinds: type) -> bool:
        return any(isinstance(each, kinds) for each in cause_chain(error))

    statuses = {each.response.status_code for each in cause_chain(error) if isinstance(each, errors.HfHubHTTPError)}
    nearby = similar_path_hint(name)
    if came(errors.HFValidationError):
        return f"{name} is neither a path here nor a hub id such as org/name{nearby}"
    if constants.HF_HUB_OFFLINE and came(
        ConnectionError, errors.LocalEntryNotFoundError, errors.RevisionResolutionError
    ):
        found = f"{name} is neither a path here nor in the hub's cache, and HF_HUB_OFFLINE is set"
        return found + (nearby or "; unset it, or fill the cache")
    if not statuses & {401, 403} and not came(errors.RepositoryNotFoundError):
        return None
    if not get_token():
        if came(errors.GatedRepoError):
            return f"{name} is gated, and there is no token; accept its terms on the hub, and {_GIVE_TOKEN}"
        return f"{name} is neither a path here nor public on the hub" + (
            nearby or f"; check the name, or if it is private, {_GIVE_TOKEN}"
        )
    if 401 in statuses:
        return f"the hub refuses the token for {name}; put a valid one in HF_TOKEN"
    if came(errors.GatedRepoError):
        return f"{name} is gated, and the token's account has no access; ask for it on the hub"
    if 403 in statuses:
        return f"the token may not read {name}; give it that permission on the hub"
    return f"{name} is neither a path here nor on the hub" + (
        nearby or "; check the name, and that the token may see it"
    )


def missing_revision(error: BaseException, repository: Repository, pinned: str | None) -> str | None:
    """None unless the hub has the repository but not the revision, or not the commit that the run is `pinned` to."""
    from huggingface_hub.errors import RevisionNotFoundError

    if not any(isinstance(link, RevisionNotFoundError) for link in cause_chain(error)):
        return None
    if pinned and pinned != repository.revision:
        return f"{repository.name} no longer has the commit {pinned}, which the run began with; name another revision"
    return (
        f"{repository.name} has no revision {repository.revision or 'main'}; name one of its branches, tags or commits"
    )


def similar_path_hint(path: str) -> str:
    """The end of a message about a missing path, if its folder has one like it."""
    with suppress(OSError):
        beside = [entry.name for entry in Path(path).parent.iterdir()]
        if Path(path).name not in beside and (name := nearest(Path(path).name, beside)):
            return f"; did you mean {Path(path).with_name(name)}?"
    return ""
