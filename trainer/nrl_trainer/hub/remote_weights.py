"""Reads parts of a hub model's weight files with range requests, so that a pod can check them without a download."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from nrl_api.spec.training import Model
from nrl_trainer.hub import models
from nrl_trainer.hub.client import HubClient, Repository

_HEADER_LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 10**8  # This is the format's own limit.
_FIRST_READ_BYTES = 2**16  # Most headers are shorter, and so take one request.
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class HubWeightFile:
    """A safetensors file on the hub."""

    client: HubClient
    repository: Repository
    commit: str
    name: str
    size: int

    def read(self, start: int, length: int) -> bytes:
        """Returns `length` bytes from `start` on, or fewer at the end of the file."""
        end = min(start + length, self.size)
        if start >= end:
            return b""
        return models.request(self.repository, self.client, lambda: self._get_range(start, end))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each tensor. Raises ValueError if the header does not describe a file of this size."""
        head = self.read(0, _FIRST_READ_BYTES)
        try:
            header_end = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(head)[0]
            if header_end > min(self.size, _MAX_HEADER_BYTES):
                raise ValueError("its header is too long")
            head += self.read(len(head), header_end - len(head))
            tensors = json.loads(head[_HEADER_LENGTH.size : header_end])
            tensors.pop("__metadata__", None)
            data_bytes = max((tensor["data_offsets"][1] for tensor in tensors.values()), default=0)
            if header_end + data_bytes != self.size:
                raise ValueError("its size is not the one that its header gives")
            return {name: tuple(tensor["shape"]) for name, tensor in tensors.items()}
        except (struct.error, ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{self.name}: {error}") from None

    def _get_range(self, start: int, end: int) -> bytes:
        url = huggingface_hub.hf_hub_url(self.repository.name, self.name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        session = huggingface_hub.get_session()
        with session.stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS) as response:
            hf_raise_for_status(response)
            position = start if response.status_code == 206 else 0  # A mirror may send the whole file.
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk[max(0, start - position) : end - position]
                position += len(chunk)
                if position >= end:
                    return bytes(data)
        raise ConnectionError(f"the hub sent too little of {self.name}")


def undownloaded_files(model: Model, client: HubClient, snapshot: Path) -> dict[str, HubWeightFile]:
    """Returns the weight files that a hub model has at the commit of `snapshot`, and that this cached folder lacks."""
    if Path(model.name).is_dir():
        return {}
    repository = models.repository_of(model)
    commit = snapshot.name
    cache = snapshot.parents[2]  # It may be the read-only one.
    try:
        entries = huggingface_hub.get_cached_repo_tree(repository.name, revision=commit, cache_dir=cache)
    except CachedRepoTreeNotFoundError:  # An older client has filled the cache.
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            return {}
        entries = models.request(
            repository, client, lambda: list(huggingface_hub.list_repo_tree(repository.name, revision=commit))
        )
    return {
        entry.path: HubWeightFile(client, repository, commit, entry.path, entry.size)
        for entry in entries
        if entry.path.endswith(".safetensors") and "/" not in entry.path and not (snapshot / entry.path).exists()
    }
