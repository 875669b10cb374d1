"""Turns a checkpoint into a folder that transformers and vLLM load, in one process and a few weights at a time."""

import hashlib
import io
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from nrl_api.errors import UserError
from nrl_api.spec.training import Lora
from nrl_api.storage import dcp_reader, fs
from nrl_api.storage.checkpoints import METADATA, StoredCheckpoint
from nrl_trainer.hub import weight_files
from nrl_trainer.hub.weight_files import WeightFileReader
from nrl_trainer.models import architecture, lora, model_config, pretrained
from nrl_trainer.models.hf_mapping import stored_weights
from nrl_trainer.models.model_config import LoadOptions
from nrl_trainer.resuming.trained_run import TrainedRun
from nrl_trainer.weights.untrained import untrained_names

_MAX_FILE_BYTES = 10**9  # A file's weights are in memory together.
_ADAPTER = "adapter"

NamedWeights = Iterator[tuple[str, Tensor]]


def write_model(run: TrainedRun, stored: StoredCheckpoint, folder: Path, dtype: str | None = None) -> str:
    """Writes the checkpoint's model into `folder`, and returns its precision: `dtype`, or that of the run's export.

    As in that export, an adapter is merged into the base model, and is also kept by itself in `adapter/`.
    """
    dtype = _copy_small_files(run, folder, dtype)
    model = run.model
    config = model_config.read(str(folder), LoadOptions(trusts_remote_code=bool(model.trust_remote_code)))
    weights = _read_weights(stored)
    with ExitStack() as stack:
        if model.lora or architecture.is_multimodal(config):
            pinned = model.model_copy(update={"revision": stored.manifest.model_commit or model.revision})
            base = stack.enter_context(weight_files.opened(Path(pretrained.fetch(pinned, weights=True))))
            if model.lora:
                adapter = dict(weights)
                _save(adapter, folder / _ADAPTER / "adapter_model.safetensors", folder)
                weights = _merged(base, adapter, model.lora, config)
            else:
                weights = _with_untrained(base, weights, config)
        _write_weight_files(((name, _in_precision(weight, dtype)) for name, weight in weights), folder)
    return dtype


def _copy_small_files(run: TrainedRun, folder: Path, dtype: str | None) -> str:
    """Copies the config and the tokenizer, and returns the precision that the config then names."""
    source = run.directory.model_files
    names = fs.sizes(source)
    if "config.json" not in names:
        raise UserError(
            f"{run.field}: {source} lacks the model's config.json; a run writes it each time that it starts"
        )
    for name in names:
        if ".." not in Path(name).parts and not Path(name).is_absolute():  # A key in a bucket may be anything.
            fs.replace(folder / name, fs.read(source / name))
    config = json.loads((folder / "config.json").read_bytes())
    if dtype and dtype != config["dtype"]:
        config["dtype"] = dtype
        fs.replace(folder / "config.json", json.dumps(config, indent=2).encode())
    return str(config["dtype"])


def _read_weights(stored: StoredCheckpoint) -> NamedWeights:
    """Yields the policy's weights. Each shard is checked against the checksum that was saved with it."""
    files = stored.manifest.files
    metadata = fs.read(stored.folder / METADATA)
    if hashlib.sha256(metadata).hexdigest() != files[METADATA].sha256:
        raise UserError(f"{stored.folder} is damaged: {METADATA} does not match its checksum; choose another step")
    for weight in dcp_reader.list_weights(metadata):
        whole = torch.empty(weight.shape, dtype=getattr(torch, weight.dtype))
        for chunk in weight.chunks:
            if chunk.file not in files:
                raise UserError(f"{stored.folder} is damaged: it has no {chunk.file}; choose another step")
            data = fs.read_range(stored.folder / chunk.file, chunk.file_offset, chunk.length)
            layout = dcp_reader.chunk_layout(io.BytesIO(data), weight, chunk)
            count = (len(data) - layout.start) // weight.itemsize
            elements = torch.frombuffer(bytearray(data), dtype=whole.dtype, count=count, offset=layout.start)
            place = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.shape, strict=True))
            whole[place] = elements.as_strided(chunk.shape, layout.strides)
        yield weight.name, whole


def _with_untrained(base: WeightFileReader, trained: NamedWeights, config: Any) -> NamedWeights:
    """Adds the weights that the trainer never loads, such as a vision tower's."""
    trained_names = set()
    for name, weight in trained:
        trained_names.add(name)
        yield name, weight
    for name in sorted(untrained_names(base, trained_names, config)):
        yield name, base.read_whole(name)


def _merged(base: WeightFileReader, adapter: dict[str, Tensor], settings: Lora, config: Any) -> NamedWeights:
    """Yields the base model's weights with the adapter added. The files may name or split a layer otherwise."""
    meta_model = pretrained.build_meta_model(config)
    layers = lora.adaptable_layers(meta_model)
    layer_by_parameter = {f"{name}.weight": name for name in lora.target_names(settings, layers)}
    adapted = {stored.name: stored for stored in stored_weights(meta_model) if stored.source in layer_by_parameter}
    for stored in adapted.values():
        base.require(stored.name, tuple(stored.view.shape))
    for name in base.shapes():
        weight = base.read_whole(name)
        if name in adapted:
            layer_name = layer_by_parameter[adapted[name].source]
            change = adapter[lora.stored_name(layer_name, "B")] @ adapter[lora.stored_name(layer_name, "A")]
            if not isinstance(layers[layer_name], torch.nn.Linear):  # GPT-2's layers keep their weights transposed.
                change = change.T.contiguous()
            view = adapted[name].view
            part = change.as_strided(view.shape, view.stride(), view.storage_offset())
            weight = weight.float().add(part, alpha=settings.alpha / settings.rank)
        yield name, weight


def _in_precision(weight: Tensor, dtype: str) -> Tensor:
    """Casts a matrix. Vectors are small, and some, such as a router's bias, must keep float32."""
    return weight.to(getattr(torch, dtype)) if weight.is_floating_point() and weight.dim() > 1 else weight


def _write_weight_files(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Writes numbered files, which get their final names once it is known how many there are."""
    names_by_file: dict[Path, list[str]] = {}
    total_bytes = 0
    for number, group in enumerate(_in_groups(weights), 1):
        file = folder / f"model-{number:05}.safetensors"
        _save(group, file, folder)
        names_by_file[file] = list(group)
        total_bytes += sum(weight.nbytes for weight in group.values())
    if len(names_by_file) == 1:
        next(iter(names_by_file)).rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for file, names in names_by_file.items():
        final = file.rename(file.with_stem(f"{file.stem}-of-{len(names_by_file):05}"))
        weight_map |= dict.fromkeys(names, final.name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    fs.replace(folder / "model.safetensors.index.json", json.dumps(index, indent=2).encode())


def _in_groups(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    group_bytes = 0
    for name, weight in weights:
        if group and group_bytes + weight.nbytes > _MAX_FILE_BYTES:
            yield group
            group = {}
            group_bytes = 0
        group[name] = weight.contiguous()
        group_bytes += weight.nbytes
    yield group


def _save(weights: dict[str, Tensor], file: Path, model_folder: Path) -> None:
    save_file(weights, file, metadata={"format": "pt"})
    shutil.copymode(model_folder / "config.json", file)  # The library lets only the owner read its files.
    fs.flush(file)
