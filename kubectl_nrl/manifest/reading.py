"""Reads one file of a manifest."""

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
# What `kubectl get -o yaml` adds. Passed over, so that a run's own YAML can launch it again.
_SERVER_METADATA = (
    *("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"),
    *("deletionTimestamp", "deletionGracePeriodSeconds", "finalizers", "ownerReferences"),
)
_PASSING_ANNOTATIONS = (
    "kubectl.kubernetes.io/last-applied-configuration",
    names.HAND_OVER_ANNOTATION,
    names.SAVE_ANNOTATION,
)
_BARE_KEY = re.compile(r"[^#]*:\s*(#.*)?")


def read(file: Path | None, kind: str = names.KIND, data: bytes | None = None) -> ManifestNode:
    """None is standard input. `data` stands for the contents of the file, which need not exist then."""
    source = os.path.normpath(file) if file else "standard input"
    if len(data := _bytes(file, source) if data is None else data) > MAX_BYTES:
        raise UserError(f"{source}: larger than 1 MiB, so it is no manifest; data goes in a file of its own")
    content = text.decode(data, source)
    parsed = _the_one(yaml_text.parse(content, source), source, kind)
    document: Any = parsed.value
    document.pop("status", None)
    if isinstance(metadata := document.get("metadata"), dict):
        for key in _SERVER_METADATA:
            metadata.pop(key, None)
        if isinstance(metadata.get("annotations"), dict):
            for key in _PASSING_ANNOTATIONS:
                metadata["annotations"].pop(key, None)

    folder = folder_of(file)
    bare = {number for number, line in enumerate(content.splitlines(), 1) if _BARE_KEY.fullmatch(line)}

    def origin_of(place: FieldPath) -> ValueOrigin:
        line = parsed.line(place)
        return ValueOrigin(f"{source}:{line}", folder, line in bare)

    return ManifestNode.of(document, origin_of)


def folder_of(file: Path | None) -> Path:
    return file.absolute().parent if file else Path.cwd()


def _bytes(file: Path | None, source: str) -> bytes:
    try:
        with file.open("rb") if file else sys.stdin.buffer as stream:
            return stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(one_line(f"cannot read {source}: {error.strerror}")) from None


def _the_one(documents: list[yaml_text.Parsed], source: str, wanted: str) -> yaml_text.Parsed:
    if not documents:
        raise UserError(f"{source}: is empty, but must hold an {wanted}")
    if len(documents) > 1:
        raise UserError(f"{source}:{documents[1].line(())}: a second document; the file must hold one {wanted} only")
    (only,) = documents
    if not isinstance(only.value, dict):
        raise UserError(f"{source}:{only.line(())}: must be a mapping with apiVersion, kind, metadata and spec")
    if (kind := only.value.get("kind", wanted)) != wanted:
        raise UserError(one_line(f"{source}:{only.line(['kind'])}: kind: must be {wanted}; got {kind}", 300))
    return only
