"""Downloads a run's model, checkpoints, logs and metrics to this machine."""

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
from kubectl_nrl.storage import checkpoints
from kubectl_nrl.storage.atomic_write import atomic_path, require_absent, safe_join
from kubectl_nrl.storage.checkpoints import CheckpointEntry
from kubectl_nrl.storage.client import FileRange, StorageClient, run_directory
from kubectl_nrl.storage.safetensors_writer import SafetensorsWriter
from nrl_api.errors import UserError
from nrl_api.spec import recovery
from nrl_api.spec.buffer import Buffer
from nrl_api.storage import dcp_reader, fs
from nrl_api.storage.checkpoints import HOLD_SECONDS, METADATA
from nrl_api.storage.records import CheckpointManifest
from nrl_operator.transfer.queries import FindModel, FindSize, ListFiles

# What can be downloaded besides a checkpoint, each with its name in the run directory.
PARTS = {
    "model": "model",
    "logs": "logs",
    "traces": "traces",
    "metrics": "metrics.jsonl",
    "evaluations": "evaluations.jsonl",
    "rollouts": "rollouts",
    "buffer": "buffer",
}
_SQLITE_HEADER_BYTES = 100
_MAX_COPIES = 5  # Of a file that the run keeps replacing.


def download(storage: StorageClient, run: Object, part: str, checkpoint: str | None, output: Path | None) -> Path:
    """Downloads one of `PARTS`, or else that checkpoint, and returns where it is. A note says which step it holds."""
    name = run["metadata"]["name"]
    source = PARTS[part]
    if part == "buffer" and run["spec"].get("buffer", {}).get("kind") == "sql":
        source += ".sqlite"
    target = output.expanduser() if output else Path(f"{name}-{source}")
    if output or not checkpoint:  # A checkpoint's default name has its step, which is not known yet.
        require_absent(target)
    downloader = Downloader(storage, run)
    if checkpoint:
        entry = checkpoints.hold(storage, run, checkpoint)
        target = target if output else Path(f"{name}-step-{entry.step}")
        downloader.checkpoint(entry, target)
        score = (
            "" if entry.score is None else f", whose {recovery.Best.of_spec(run['spec']).metric} is {entry.score:.4g}"
        )
        terminal.note(f"This is step {entry.step} of {name}{score}")
    elif part == "model":
        step = downloader.model(target)
        if step is not None and step != run["status"].get("progress", {}).get("step", step):
            terminal.note(f"This is step {step}, at which {name} last finished; for a later one, use --checkpoint")
    elif part == "rollouts":
        downloader.rollouts(target)
    elif part == "buffer":
        downloader.buffer(f"{run_directory(run)}/{source}", target)
    elif source.endswith(".jsonl"):
        downloader.json_lines(source, target)
    else:
        downloader.folder(source, target)
    return target


@dataclass(frozen=True)
class Downloader:
    """Downloads the files of one run. Each public method creates `target`, complete or not at all."""

    storage: StorageClient
    run: Object

    @property
    def _name(self) -> str:
        return str(self.run["metadata"]["name"])

    def model(self, target: Path) -> int | None:
        """Downloads the model that the run exported as it finished, and returns its step."""
        checkpoints.require_weights(self.run)
        directory = run_directory(self.run)
        export = self.storage.query(self.run, directory, FindModel())
        # An object store shows our trainer's export while it is written. A program of the user's notes no step.
        is_unfinished = export.step is None and "entrypoint" not in self.run["spec"]
        if not export.sizes or is_unfinished:
            raise UserError(
                f"{self._name} has no model yet, which a run writes as it finishes; try --checkpoint latest"
            )
        with atomic_path(target, sum(export.sizes.values())) as temporary:
            self._copy_files(f"{directory}/model", export.sizes, temporary)
            if self.storage.query(self.run, directory, FindModel()) != export:
                raise UserError(f"the model of {self._name} changed while it was read; try again")
        return export.step

    def folder(self, name: str, target: Path) -> None:
        """Downloads a folder of the run directory, without the logs' indexes."""
        folder = f"{run_directory(self.run)}/{name}"
        sizes = {file: size for file, size in self._file_sizes(folder).items() if not file.endswith(".times")}
        if not sizes:
            raise UserError(f"{self._name} has no {name} in {folder}")
        with atomic_path(target, sum(sizes.values())) as temporary:
            self._copy_files(folder, sizes, temporary)

    def rollouts(self, target: Path) -> None:
        """Downloads the Parquet files. The newest is copied again if the run has replaced it with a longer one."""
        folder = f"{run_directory(self.run)}/rollouts"
        to_copy = self._file_sizes(folder)
        if not to_copy:
            raise UserError(f"{self._name} has no completions in {folder}")
        with atomic_path(target, sum(to_copy.values())) as temporary:
            for _ in range(_MAX_COPIES):
                self._copy_files(folder, to_copy, temporary)
                sizes = self._file_sizes(folder)
                to_copy = {name: sizes[name] for name, size in to_copy.items() if sizes.get(name, size) != size}
                if not to_copy:
                    return
                fs.remove_files(temporary, to_copy)
            raise UserError(f"the completions of {self._name} kept changing while they were read; try again")

    def buffer(self, default_location: str, target: Path) -> None:
        """Downloads a buffer of files or in SQLite, which must not change meanwhile."""
        settings = Buffer.model_validate(self.run["spec"].get("buffer", {}))
        if settings.kind == "memory":
            raise UserError(f"{self._name} has no buffer, since spec.buffer.kind is memory; try --rollouts")
        if settings.url or settings.url_variable:
            raise UserError(f"the buffer of {self._name} is in a database server; use that server's own client")
        location = (settings.path or default_location).rstrip("/")
        self._require_in_storage(location, "the buffer")
        if settings.kind == "sql":
            self._copy_database(location, target)
            return
        sizes = self._file_sizes(location)
        if not sizes:
            raise UserError(f"{self._name} has no buffer in {location} so far")
        with atomic_path(target, sum(sizes.values())) as temporary:
            self._copy_files(location, sizes, temporary)
            if self._file_sizes(location) != sizes:
                raise UserError(f"{location} changed while it was read; try again, or stop the run that writes it")

    def _copy_database(self, file: str, target: Path) -> None:
        """Copies a SQLite file. Its header counts its changes, and it has a journal while one is under way."""
        folder, _, name = file.rpartition("/")

        def state() -> tuple[int, bytes]:
            if self.storage.query(self.run, f"{file}-journal", FindSize()).size:
                raise UserError(f"{file} is in the middle of a write; try again, or resume and stop the run")
            size = self.storage.query(self.run, file, FindSize()).size
            header = FileRange(name, 0, min(size, _SQLITE_HEADER_BYTES))
            return size, b"".join(self.storage.stream(self.run, folder, [header]))

        size, header = state()
        if not size:
            raise UserError(f"{self._name} has no buffer in {file} so far")
        with atomic_path(target, size) as temporary, temporary.open("xb") as stream, bytes_bar(size) as advance:
            _write_blocks(self.storage.stream(self.run, folder, [FileRange(name, 0, size)]), size, stream, advance)
            if state() != (size, header):
                raise UserError(f"{file} changed while it was read; try again, or stop the run that writes it")

    def _require_in_storage(self, location: str, subject: str) -> None:
        storage = storage_of(self.run)
        root = recovery.Storage.model_validate(storage).root if storage else run_directory(self.run)
        if not posixpath.normpath(location).startswith(posixpath.normpath(root) + "/"):
            raise UserError(f"{subject} is in {location}, and download reaches only what is under {root}")

    def json_lines(self, name: str, target: Path) -> None:
        """Downloads the complete lines of a file that the run may still be appending to."""
        data = self.storage.contents(self.run, f"{run_directory(self.run)}/{name}")
        complete_lines = data[: data.rfind(b"\n") + 1]
        if not complete_lines:
            raise UserError(f"{self._name} has no {Path(name).stem} so far")
        with atomic_path(target, len(complete_lines)) as temporary:
            temporary.write_bytes(complete_lines)

    def checkpoint(self, entry: CheckpointEntry, target: Path) -> None:
        """Downloads our trainer's checkpoint as a Hugging Face model, and a program's own as it is."""
        if "entrypoint" in self.run["spec"]:
            self._copy_checkpoint(entry, target)
        else:
            self._convert_checkpoint(entry, target)

    def _copy_checkpoint(self, entry: CheckpointEntry, target: Path) -> None:
        self._require_in_storage(entry.path, f"step {entry.step}")
        sizes = self._file_sizes(entry.path)
        if not sizes:
            raise UserError(f"{entry.path} is no folder with files in it; see kubectl nrl checkpoints {self._name}")
        terminal.note("This is a checkpoint of your own program, so it is copied as it is")
        with atomic_path(target, sum(sizes.values())) as temporary:
            self._copy_files(entry.path, sizes, temporary)
            if self._file_sizes(entry.path) not in (sizes, {}):
                raise UserError(f"{entry.path} changed while it was read; try again")

    def _convert_checkpoint(self, entry: CheckpointEntry, target: Path) -> None:
        """Copies the model's config and tokenizer, and streams the weights' chunks into safetensors files."""
        is_lora = self.run["spec"].get("model", {}).get("lora") is not None
        config_folder = f"{run_directory(self.run)}/model-files" + ("/adapter" if is_lora else "")
        config_name = "adapter_config.json" if is_lora else "config.json"
        config_sizes = self._file_sizes(config_folder)
        if config_name not in config_sizes:
            raise UserError(
                f"{config_folder} lacks the model's {config_name}; a run writes it each time that it starts"
            )
        if is_lora:
            terminal.note("A checkpoint of a LoRA run holds only the adapter, which PEFT loads onto the base model")
        weights = self._list_weights(entry)
        chunks = [(weight, chunk) for weight in weights for chunk in weight.chunks]
        chunks.sort(key=lambda pair: (pair[1].file, pair[1].file_offset))
        ranges = [FileRange(chunk.file, chunk.file_offset, chunk.length) for _, chunk in chunks]
        range_sizes = [file_range.size for file_range in ranges]
        model_bytes = sum(weight.nbytes for weight in weights) + sum(config_sizes.values())
        with atomic_path(target, model_bytes + max(range_sizes, default=0)) as temporary:
            self._copy_files(config_folder, config_sizes, temporary)
            writer = SafetensorsWriter(temporary, weights, adapter=is_lora)
            blocks = self._renewing_hold(entry, self.storage.stream(self.run, entry.path, ranges))
            with bytes_bar(sum(range_sizes)) as advance:
                for weight, chunk in chunks:
                    with tempfile.TemporaryFile(dir=temporary) as chunk_file:  # The usual folder may be in memory.
                        _write_blocks(blocks, chunk.length, chunk_file, advance)
                        writer.write_chunk(weight, chunk, chunk_file)

    def _renewing_hold(self, entry: CheckpointEntry, blocks: Iterator[bytes]) -> Iterator[bytes]:
        """Yields the blocks, and renews the hold on the checkpoint for as long as they come."""
        held_at = time.monotonic()
        for block in blocks:
            if time.monotonic() - held_at > HOLD_SECONDS / 3:
                checkpoints.hold(self.storage, self.run, str(entry.step))
                held_at = time.monotonic()
            yield block

    def _list_weights(self, entry: CheckpointEntry) -> list[dcp_reader.DcpWeight]:
        """Returns the checkpoint's weights, once their metadata has been checked against its manifest."""
        manifest_json = self.storage.contents(self.run, f"{entry.path}/manifest.json")
        try:
            files = CheckpointManifest.model_validate_json(manifest_json).files
        except ValidationError:
            raise UserError(f"step {entry.step} has just been removed; try again, or raise checkpoints.keep") from None
        metadata = self.storage.contents(self.run, f"{entry.path}/{METADATA}")
        if METADATA in files and hashlib.sha256(metadata).hexdigest() == files[METADATA].sha256:
            weights = dcp_reader.list_weights(metadata)
            if all(chunk.file in files for weight in weights for chunk in weight.chunks):
                return weights
        raise UserError(f"the checkpoint is damaged: {METADATA} does not match its manifest; choose another step")

    def _file_sizes(self, folder: str) -> dict[str, int]:
        return self.storage.query(self.run, folder, ListFiles()).sizes

    def _copy_files(self, folder: str, sizes: dict[str, int], destination: Path) -> None:
        local_files = {safe_join(destination, name): size for name, size in sizes.items()}
        blocks = self.storage.stream(self.run, folder, [FileRange(name, 0, size) for name, size in sizes.items()])
        with bytes_bar(sum(sizes.values())) as advance:
            for file, size in local_files.items():
                file.parent.mkdir(parents=True, exist_ok=True)
                with file.open("xb") as stream:
                    _write_blocks(blocks, size, stream, advance)


def _write_blocks(blocks: Iterator[bytes], size: int, stream: IO[bytes], advance: Callable[[int], None]) -> None:
    """Writes the next `size` bytes of the blocks, which end where a block does."""
    while size:
        written = stream.write(next(blocks))
        advance(written)
        size -= written
