"""Opens a run's results by any of its names.

| The user writes | It is |
|---|---|
| `gsm8k` | The RLRun |
| `gsm8k-1a2b3c4d`, `/workspace/runs/gsm8k-1a2b3c4d`, `s3://…/runs/gsm8k-1a2b3c4d` | A run directory on the cluster |
| `runs/mine` | A run directory on this machine |

A directory is given the form of an RLRun, with the spec from its record, so that a verb need not tell the two apart.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from kubectl_nrl.cluster import profiles
from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.storage import placeholder
from kubectl_nrl.storage.client import RETRY_SECONDS, StorageClient
from kubectl_nrl.storage.local_client import LocalStorageClient
from nrl_api import names
from nrl_api.errors import UserError, either, one_line
from nrl_api.spec.pods import STORAGE_PATH
from nrl_api.spec.recovery import Storage
from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.transfer.queries import RUN_DIRECTORY_NAME, DescribeRun, RunDescription


@contextmanager
def open_results(
    kubectl: Kubectl,
    reference: str,
    *,
    claim: str | None = None,
    secret: str | None = None,
    with_metrics: bool = False,
    retry_seconds: float = RETRY_SECONDS,
) -> Iterator[tuple[StorageClient, Object]]:
    """Yields a client, and the run to ask it about. `claim` or `secret` say how to reach a directory's storage."""
    query = DescribeRun(with_metrics=with_metrics)
    if run := _find_rlrun(kubectl, reference):
        if claim or secret:
            raise UserError(f"--claim and --secret are for a run directory, and {reference} is a run; leave them out")
        with StorageClient(kubectl, retry_seconds=retry_seconds) as client:
            yield client, run
        return
    if is_local_directory(reference):
        yield LocalStorageClient(), _as_run(query.execute(Path(reference).absolute()), None)
        return

    runs = kubectl.json("get", names.RESOURCE)["items"]
    storages = _storages_to_search(kubectl, runs, reference, claim, secret)
    for storage in storages:
        location = reference.rstrip("/") if "/" in reference else f"{storage.root}/runs/{reference}"
        with placeholder.connect(kubectl, runs, storage, "reader", retry_seconds) as (client, host):
            description = client.query(host, location, query)
            if description.record or description.status.logs:
                run = _as_run(description, storage)
                client.reach_through(host, run)
                yield client, run
                return
    searched = either(f"the claim {storage.claim_name}" if storage.claim_name else storage.root for storage in storages)
    raise UserError(f"there is no run directory {reference} in {searched}; kubectl nrl prune --dry-run lists them")


def find_run(
    kubectl: Kubectl, reference: str, *, claim: str | None = None, secret: str | None = None, with_metrics: bool = False
) -> Object:
    """Returns the RLRun, or what stands for the run directory, for a caller that reads none of its files."""
    with open_results(kubectl, reference, claim=claim, secret=secret, with_metrics=with_metrics) as (_, run):
        return run


def is_directory(run: Object) -> bool:
    """Whether this stands for a run directory, and is no RLRun."""
    return run.get("kind") == names.DIRECTORY_KIND


def is_on_this_machine(run: Object) -> bool:
    return is_directory(run) and "storage" not in run["spec"]


def is_local_directory(reference: str) -> bool:
    """Whether this machine has a run directory at that path. A project may have a manifest named run.yaml."""
    if not reference or "://" in reference:
        return False
    directory = RunDirectory(Path(reference))
    with suppress(UserError, OSError, ValueError):
        return directory.log(1).exists() or directory.record() is not None
    return False


def _find_rlrun(kubectl: Kubectl, reference: str) -> Object | None:
    """Returns the RLRun of that name, or None if the reference may be a directory. Anything else is an error."""
    if "/" in reference or reference in (".", ".."):
        return None
    try:
        return kubectl.get_run(reference)
    except UserError:
        if RUN_DIRECTORY_NAME.fullmatch(reference) or is_local_directory(reference):
            return None
        raise


def _storages_to_search(
    kubectl: Kubectl, runs: list[Object], reference: str, claim: str | None, secret: str | None
) -> list[Storage]:
    """Returns the storage that the flags name, or else those of the namespace's runs and of the default profile."""
    is_uri = "://" in reference
    if "/" in reference and not is_uri and not PurePosixPath(reference).is_relative_to(STORAGE_PATH):
        raise UserError(one_line(f"{reference} is no run directory on this machine, nor a path under {STORAGE_PATH}"))
    if (claim and is_uri) or (secret and not is_uri):
        raise UserError("--claim goes with a directory's name or path, and --secret with its URI")
    if claim:
        return [_storage({"claimName": claim}, "--claim")]
    root = reference.rstrip("/").rpartition("/runs/")[0] or reference
    if secret:
        return [_storage({"uri": root, "secretName": secret}, reference)]

    known = list(filter(None, map(placeholder.parse_storage, runs)))
    profile = profiles.from_cluster(kubectl, None)
    if profile and profile.storage:
        in_namespace = profile.in_namespace(kubectl.current_namespace()) if profile.storage.uri else profile
        known.append(_storage(in_namespace.document()["storage"], "the default profile"))
    known = list(dict.fromkeys(known))
    if is_uri:
        matching = [storage for storage in known if reference.startswith(f"{storage.root}/")]
        return matching[:1] or [_storage({"uri": root}, reference)]
    candidates = [storage for storage in known if storage.claim_name or "/" not in reference]
    if not candidates:
        raise UserError(f"no run here names a storage to look for {reference} in; add --claim NAME, or give its URI")
    return candidates


def _storage(document: Object, origin: str) -> Storage:
    try:
        return Storage.model_validate(document)
    except ValidationError:
        raise UserError(one_line(f"{origin}: names no valid claim, Secret or place in an object store")) from None


def _as_run(description: RunDescription, storage: Storage | None) -> Object:
    record = description.record
    directory = description.status.run_directory
    assert directory
    spec = {key: value for key, value in (record.spec if record else {}).items() if key != "storage"}
    return {
        "kind": names.DIRECTORY_KIND,
        "metadata": {"name": PurePosixPath(directory).name or directory, "uid": directory, "generation": 1},
        "spec": spec | ({"storage": storage.document()} if storage else {}),
        "status": description.status.document(),
    }
