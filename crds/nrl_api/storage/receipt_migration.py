"""Writes the receipts for a run directory of a release that kept none, from what its record says that nrl wrote."""

import glob
import json
import re
from pathlib import Path

from nrl_api.storage import fs, rollouts
from nrl_api.storage.appendable_file import AppendableFile
from nrl_api.storage.checkpoints import identity_of
from nrl_api.storage.ownership import TAIL_BYTES, OwnedFiles, tail_of
from nrl_api.storage.records import RunRecord

_CHECKPOINT_FOLDER = re.compile(r"step-(\d+)((\.\d+)?\.partial)?")
_CHECKPOINT_FILES = (
    "__*_*.distcp",
    ".metadata",
    ".metadata.tmp",
    "checksums.json",
    "manifest.json",
    "manifest.json.partial",
    "damaged.txt",
    "damaged.txt.partial",
)
_WEIGHT_FILES = (
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "adapter/adapter_model.safetensors",
)
_MAX_SAMPLE_FILES = 1000


def adopt(root: Path, record: RunRecord) -> None:
    """Writes the receipts, and can be repeated. Past attempts' logs need none, since nrl never writes to them again."""
    owned = OwnedFiles(root)
    for name in ("run.yaml", "attempt"):
        owned.adopt_file(root / name)
    if record.spec.get("entrypoint"):
        _adopt_programs_records(owned)
    else:
        _adopt_trainers_files(owned, has_exported=record.exported_step is not None)


def _adopt_programs_records(owned: OwnedFiles) -> None:
    """Adopts an entrypoint's records. The program may have taken either name, so each must have nrl's form."""
    checkpoints = owned.root / "checkpoints.json"
    metrics = owned.root / "metrics.jsonl"
    paths = _parse_object(AppendableFile(checkpoints).read(0, TAIL_BYTES))
    if paths is not None and all(step.isdecimal() and isinstance(path, str) for step, path in paths.items()):
        owned.adopt_file(checkpoints)
    if all(map(_is_reported_step, AppendableFile(metrics).lines())):
        owned.adopt_file(metrics)


def _is_reported_step(line: bytes) -> bool:
    row = _parse_object(line) or {}
    return isinstance(row.pop("step", None), int) and all(isinstance(value, float) for value in row.values())


def _parse_object(data: bytes) -> dict[str, object] | None:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


def _adopt_trainers_files(owned: OwnedFiles, *, has_exported: bool) -> None:
    root = owned.root
    small_files = list(fs.sizes(root / "model-files"))
    for name in ("metrics.jsonl", "evaluations.jsonl"):
        if not AppendableFile(root / name).has_copy():
            owned.adopt_file(root / name)
    for name in small_files:
        owned.adopt_file(root / "model-files" / name)
    model_patterns = [*_WEIGHT_FILES, *map(glob.escape, small_files)]
    for name in fs.names(root):
        if name == "model" and has_exported:
            owned.adopt_folder(root / name, model_patterns)
            owned.settle(root / name)
        elif re.fullmatch(r"model\.\d+\.partial", name):
            owned.adopt_folder(root / name, model_patterns)
        elif name == "sync":
            owned.adopt_folder(root / name, ["step-*-bucket-*.safetensors"])
        elif name == "tensorboard":
            owned.adopt_folder(root / name, ["*events.out.tfevents.??????????.??????.*"])
        elif name == "wandb":
            owned.adopt_folder(root / name, ["offline-run-*"])
    for name in fs.names(root / "traces"):
        owned.adopt_folder(root / "traces" / name, ["rank-*.json.gz", "engine.json.gz"])
    folders = list(filter(None, map(_CHECKPOINT_FOLDER.fullmatch, fs.names(root / "checkpoints"))))
    for folder in folders:
        path = root / "checkpoints" / folder[0]
        owned.adopt_folder(path, _CHECKPOINT_FILES)
        if identity := identity_of(path):
            owned.identify(path, identity)
    for file in rollouts.list_files(root / "rollouts"):
        if rollouts.FORMAT_KEY.encode() in tail_of(file.path, file.size):
            owned.adopt_file(file.path)
    _adopt_samples(owned, after=min((int(folder[1]) for folder in folders), default=0))


def _adopt_samples(owned: OwnedFiles, after: int) -> None:
    """Adopts the samples of the steps that may be taken again. A step has its line of metrics before its samples."""
    steps = sum(1 for _ in AppendableFile(owned.root / "metrics.jsonl").lines())
    for step in range(max(after, steps - _MAX_SAMPLE_FILES) + 1, steps + 1):
        owned.adopt_file(owned.root / "samples" / f"step-{step}.jsonl")
