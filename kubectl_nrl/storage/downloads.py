"""Brings a run's results to this machine."""

import hashlib
import posixpath
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pydantic import ValidationError

from kubectl_nrl.cluster.kubectl import Object, storage_of
from kubectl_nrl.output import terminal
from kubectl_nrl.output.progress import bytes_bar
from kubectl_nrl.storage import checkpoints, dcp_reader
from kubectl_nrl.storage.atomic_write import atomic_path, safe_join
from kubectl_nrl.storage.checkpoints import CheckpointEntry
from kubectl_nrl.storage.client import FileRange, StorageClient, run_directory
from kubectl_nrl.storage.safetensors_writer import SafetensorsWriter
from nrl_api.errors import UserError
from nrl_api.spec import recovery
from nrl_api.storage.checkpoints import HOLD_SECONDS, METADATA
from nrl_api.storage.records import CheckpointManifest
from nrl_operator.transfer.queries import FindModel, ListFiles


@dataclass(frozen=True)
class Downloader:
    storage: StorageClient
    run: Object

    @property
    def _name(self) -> str:
        return str(self.run["metadata"]["name"])

    def model(self, target: Path) -> None:
        directory = run_directory(self.run)
        export = self.storage.query(self.run, directory, FindModel())
        # An object store shows our trainer's export while it is written. A program of the user's notes no step.
        if not export.sizes or (export.step is None and "entrypoint" not in self.run["spec"]):
            raise UserError(
                f"{self._name} has no model yet, which a run writes as it finishes; try --checkpoint latest"
            )
        with atomic_path(target, sum(export.sizes.values())) as draft:
            self._copy(f"{directory}/model", export.sizes, draft)
            if self.storage.query(self.run, directory, FindModel()) != export:
                raise UserError(f"the model of {self._name} changed while it was read; try again")

    def folder(self, kind: str, target: Path) -> None:
        folder = f"{run_directory(self.run)}/{kind}"
        if not (sizes := {name: size for name, size in self._sizes(folder).items() if not name.endswith(".times")}):
            raise UserError(f"{self._name} has no {kind} in {folder}")
        with atomic_path(target, sum(sizes.values())) as draft:
            self._copy(folder, sizes, draft)

    def rows(self, file: str, target: Path) -> None:
        data = self.storage.contents(self.run, f"{run_directory(self.run)}/{file}")
        if not (data := data[: data.rfind(b"\n") + 1]):
            raise UserError(f"{self._name} has no {Path(file).stem} so far")
        with atomic_path(target, len(data)) as draft:
            draft.write_bytes(data)

    def checkpoint(self, entry: CheckpointEntry, target: Path) -> None:
        if "entrypoint" in self.run["spec"]:
            self._as_it_is(entry, target)
        else:
            self._converted(entry, target)

    def _as_it_is(self, entry: CheckpointEntry, target: Path) -> None:
        root = recovery.Storage.model_validate(storage_of(self.run)).root
        if not posixpath.normpath(entry.path).startswith(posixpath.normpath(root) + "/"):
            raise UserError(f"step {entry.step} is in {entry.path}, and download reaches only what is under {root}")
        if not (sizes := self._sizes(entry.path)):
            raise UserError(f"{entry.path} is no folder with files in it; see kubectl nrl checkpoints {self._name}")
        terminal.note("This is a checkpoint of your own program, so it is copied as it is")
        with atomic_path(target, sum(sizes.values())) as draft:
            self._copy(entry.path, sizes, draft)
            if self._sizes(entry.path) not in (sizes, {}):
                raise UserError(f"{entry.path} changed while it was read; try again")

    def _converted(self, entry: CheckpointEntry, target: Path) -> None:
        adapter = self.run["spec"].get("model", {}).get("lora") is not None
        model_files = f"{run_directory(self.run)}/model-files{'/adapter' * adapter}"
        if (config := "adapter_config.json" if adapter else "config.json") not in (small := self._sizes(model_files)):
            raise UserError(f"{model_files} lacks the model's {config}; a run writes it each time that it starts")
        if adapter:
            terminal.note("A checkpoint of a LoRA run holds only the adapter, which PEFT loads onto the base model")
        weights = self._weights(entry)
        chunks = [(weight, chunk) for weight in weights for chunk in weight.chunks]
        chunks.sort(key=lambda pair: (pair[1].file, pair[1].offset))
        parts = [FileRange(chunk.file, chunk.offset, chunk.length) for _, chunk in chunks]
        room = sum(weight.size for weight in weights) + max((part.size for part in parts), default=0)
        with atomic_path(target, room + sum(small.values())) as draft:
            self._copy(model_files, small, draft)
            files = SafetensorsWriter(draft, weights, adapter=adapter)
            blocks = self._while_holding(entry, self.storage.stream(self.run, entry.path, parts))
            with bytes_bar(sum(part.size for part in parts)) as advance:
                for weight, chunk in chunks:
                    with tempfile.TemporaryFile(dir=draft) as saved:  # The usual folder may be in memory.
                        _take(blocks, chunk.length, saved, advance)
                        files.write_chunk(weight, chunk, saved)

    def _while_holding(self, entry: CheckpointEntry, blocks: Iterator[bytes]) -> Iterator[bytes]:
        """Renews the hold on the checkpoint for as long as its blocks come."""
        held_at = time.monotonic()
        for block in blocks:
            if time.monotonic() - held_at > HOLD_SECONDS / 3:
                checkpoints.hold(self.storage, self.run, str(entry.step))
                held_at = time.monotonic()
            yield block

    def _weights(self, entry: CheckpointEntry) -> list[dcp_reader.DcpWeight]:
        try:
            files = CheckpointManifest.model_validate_json(
                self.storage.contents(self.run, f"{entry.path}/manifest.json")
            ).files
        except ValidationError:
            raise UserError(f"step {entry.step} has just been removed; try again, or raise checkpoints.keep") from None
        metadata = self.storage.contents(self.run, f"{entry.path}/{METADATA}")
        if METADATA in files and hashlib.sha256(metadata).hexdigest() == files[METADATA].sha256:
            weights = dcp_reader.list_weights(metadata)
            if all(chunk.file in files for weight in weights for chunk in weight.chunks):
                return weights
        raise UserError(f"the checkpoint is damaged: {METADATA} does not match its manifest; choose another step")

    def _sizes(self, folder: str) -> dict[str, int]:
        return self.storage.query(self.run, folder, ListFiles()).sizes

    def _copy(self, folder: str, sizes: dict[str, int], draft: Path) -> None:
        files = {safe_join(draft, name): size for name, size in sizes.items()}
        blocks = self.storage.stream(self.run, folder, [FileRange(name, 0, size) for name, size in sizes.items()])
        with bytes_bar(sum(sizes.values())) as advance:
            for file, size in files.items():
                file.parent.mkdir(parents=True, exist_ok=True)
                with file.open("xb") as stream:
                    _take(blocks, size, stream, advance)


def _take(blocks: Iterator[bytes], size: int, stream: IO[bytes], advance: Callable[[int], None]) -> None:
    while size:
        written = stream.write(next(blocks))
        advance(written)
        size -= written
