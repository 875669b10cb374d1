"""Reads one YAML file of a manifest into a tree whose values know their lines."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from kubectl_nrl.manifest.document import FieldPath, ManifestNode, ValueOrigin
from nrl_api import names, text
from nrl_api.errors import UserError, one_line
from nrl_api.schema import yaml_text

MAX_BYTES = 2**20
# What `kubectl get -o yaml` adds. It is dropped, so that a run's own YAML can launch it again.
_SERVER_METADATA = (
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "managedFields",
    "selfLink",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "finalizers",
    "ownerReferences",
)
_TRANSIENT_ANNOTATIONS = (
    "kubectl.kubernetes.io/last-applied-configuration",
    names.HAND_OVER_ANNOTATION,
    names.SAVE_ANNOTATION,
    names.PRUNED_ANNOTATION,
    names.REPLACED_ANNOTATION,
)
_BARE_KEY = re.compile(r"[^#]*:\s*(#.*)?")


def read(file: Path | None, kind: str = names.KIND, data: bytes | None = None) -> ManifestNode:
    """Reads `file`, or standard input if it is None. `data` stands for the file, which need not exist then."""
    source = os.path.normpath(file) if file else "standard input"
    if data is None:
        data = _read_bytes(file, source)
    if len(data) > MAX_BYTES:
        raise UserError(f"{source}: larger than 1 MiB, so it is no manifest; data goes in a file of its own")
    content = text.decode(data, source)
    parsed = _only_document(yaml_text.parse(content, source), source, kind)
    _drop_server_fields(parsed.value)

    folder = folder_of(file)
    bare_key_lines = {number for number, line in enumerate(content.splitlines(), 1) if _BARE_KEY.fullmatch(line)}

    def origin_of(path: FieldPath) -> ValueOrigin:
        line = parsed.line(path)
        return ValueOrigin(f"{source}:{line}", folder, is_bare_key=line in bare_key_lines)

    return ManifestNode.of(parsed.value, origin_of)


def folder_of(file: Path | None) -> Path:
    """Returns the folder that a manifest's paths start from. For standard input it is the working folder."""
    return file.absolute().parent if file else Path.cwd()


def _drop_server_fields(document: Any) -> None:
    document.pop("status", None)
    metadata = document.get("metadata")
    if not isinstance(metadata, dict):
        return
    for key in _SERVER_METADATA:
        metadata.pop(key, None)
    if isinstance(metadata.get("annotations"), dict):
        for key in _TRANSIENT_ANNOTATIONS:
            metadata["annotations"].pop(key, None)


def _read_bytes(file: Path | None, source: str) -> bytes:
    try:
        with file.open("rb") if file else sys.stdin.buffer as stream:
            return stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(one_line(f"cannot read {source}: {error.strerror}")) from None


def _only_document(documents: list[yaml_text.Parsed], source: str, kind: str) -> yaml_text.Parsed:
    if not documents:
        raise UserError(f"{source}: is empty, but must hold an {kind}")
    if len(documents) > 1:
        raise UserError(f"{source}:{documents[1].line(())}: a second document; the file must hold one {kind} only")
    (document,) = documents
    if not isinstance(document.value, dict):
        raise UserError(f"{source}:{document.line(())}: must be a mapping with apiVersion, kind, metadata and spec")
    actual_kind = document.value.get("kind", kind)
    if actual_kind != kind:
        raise UserError(one_line(f"{source}:{document.line(['kind'])}: kind: must be {kind}; got {actual_kind}", 300))
    return document
