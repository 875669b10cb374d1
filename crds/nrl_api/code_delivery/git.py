"""Fetches one commit of a repository as an archive. dulwich speaks the protocol, so no image needs git."""

import io
import os
import posixpath
import re
import stat
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.spec.code import GIT_VARIABLES, MAX_BYTES, Git
from nrl_api.storage.code_folder import COMMIT, PROJECT

try:
    from dulwich.client import HTTPUnauthorized, get_transport_and_path_from_url
    from dulwich.errors import GitProtocolError, NotGitRepository, NotTreeError
    from dulwich.object_store import iter_tree_contents, peel_sha
    from dulwich.repo import Repo
except ImportError:
    raise UserError("spec.code.git needs the package dulwich, which nrl[trainer] has") from None

_TIMEOUT_SECONDS = 120
_FIELD = "spec.code.git"


def archive(source: Git, scratch: Path) -> Path:
    """Fetches the project into `scratch`, and returns its archive, which has the layout of a `CodeFolder`."""
    file = scratch / "code.tar.gz"
    with Repo.init_bare(scratch / "repository", mkdir=True) as repository:
        commit = _fetch(source, repository)
        with tarfile.open(file, "w:gz", compresslevel=1) as packed:
            _add_file(packed, COMMIT, commit.id)
            _add_tree(packed, repository, _project_tree(source, repository, commit))
    return file


def _fetch(source: Git, repository: Any) -> Any:
    """Fetches the revision into the repository, and returns its commit."""
    credentials: dict[str, Any] = {key: os.environ.get(name, "").strip() or None for key, name in GIT_VARIABLES.items()}
    client: Any
    client, path = get_transport_and_path_from_url(source.url, timeout=_TIMEOUT_SECONDS, quiet=True, **credentials)
    with _explaining_failures(source):
        refs = client.get_refs(path).refs
        object_id = _resolve(source, refs)
        try:
            client.fetch(path, repository, lambda *_, **__: [object_id], depth=1)
        except GitProtocolError:
            if object_id in refs.values():
                raise
            client.fetch(path, repository)  # Some servers give a commit only as part of a branch's history.
    if object_id not in repository.object_store:
        raise UserError(f"{_FIELD}.revision: {source.url} has no commit {source.revision}; has it been pushed?")
    return peel_sha(repository.object_store, object_id)[1]


def _resolve(source: Git, refs: dict[bytes, bytes]) -> Any:
    """Returns the id of the object that the revision names."""
    revision = source.revision or "HEAD"
    for prefix in ("", "refs/tags/", "refs/heads/"):
        if object_id := refs.get(f"{prefix}{revision}".encode()):
            return object_id
    if re.fullmatch(r"[0-9a-fA-F]{40}", revision):
        return revision.lower().encode()
    ref_names = [name[1] for ref in refs if (name := re.fullmatch(r"refs/(?:heads|tags)/([^^]+)", os.fsdecode(ref)))]
    hint = suggestion(revision, ref_names) if ref_names else "it is empty"
    if re.fullmatch(r"[0-9a-f]{6,39}", revision):
        hint = "a commit needs all 40 digits"
    raise UserError(one_line(f"{_FIELD}.revision: {source.url} has no branch or tag {revision}; {hint}", 400))


@contextmanager
def _explaining_failures(source: Git) -> Iterator[None]:
    hint = "check the Secret's username and password" if source.secret_name else "if it is private, set secretName"
    try:
        yield
    except (HTTPUnauthorized, NotGitRepository):
        raise UserError(f"{_FIELD}.url: {source.url} is no repository that the run may read; {hint}") from None
    except GitProtocolError as error:
        message = one_line(f"{_FIELD}.url: cannot fetch {source.url}: {error}", 400)
        if error.__cause__ or re.search(r"http resp (5|429)", str(error)):
            raise RetryableError(message, Cause.STORAGE) from None
        raise UserError(f"{message}; {hint}") from None


def _project_tree(source: Git, repository: Any, commit: Any) -> bytes:
    try:
        mode, tree = repository[commit.tree].lookup_path(repository.__getitem__, (source.sub_path or "").encode())
    except (KeyError, NotTreeError):
        mode = 0
        tree = b""
    if not stat.S_ISDIR(mode):
        raise UserError(f"{_FIELD}.subPath: the commit {commit.id.decode()} has no folder {source.sub_path}")
    return bytes(tree)


def _add_tree(packed: tarfile.TarFile, repository: Any, tree: Any) -> None:
    """Adds the tree's files, without submodules, and without links that lead out of it."""
    total = 0
    for entry in iter_tree_contents(repository.object_store, tree):
        name = f"{PROJECT}/{os.fsdecode(entry.path)}"
        if stat.S_ISREG(entry.mode):
            data = repository[entry.sha].data
            total += len(data)
            if total > MAX_BYTES:
                raise UserError(f"{_FIELD}: the files have over {MAX_BYTES // 10**6} MB; choose a subPath")
            _add_file(packed, name, data, entry.mode & 0o777)
        elif stat.S_ISLNK(entry.mode):
            link = tarfile.TarInfo(name)
            link.type = tarfile.SYMTYPE
            link.linkname = os.fsdecode(repository[entry.sha].data)
            target = posixpath.normpath(posixpath.join(posixpath.dirname(name), link.linkname))
            if target.startswith(f"{PROJECT}/"):
                packed.addfile(link)


def _add_file(packed: tarfile.TarFile, name: str, data: bytes, mode: int = 0o644) -> None:
    entry = tarfile.TarInfo(name)
    entry.size = len(data)
    entry.mode = mode
    packed.addfile(entry, io.BytesIO(data))
