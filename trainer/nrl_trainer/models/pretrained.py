"""Finds the model's files, and refuses a model that we would train wrongly."""

import copy
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import GenerationConfig

from nrl_api.errors import UserError, one_line
from nrl_api.spec.training import Model
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.hub import errors, file_patterns, models, quantized_weights, weight_files
from nrl_trainer.hub.client import HubClient
from nrl_trainer.hub.remote_weights import HubWeightFile
from nrl_trainer.models import architecture, lora, model_config, reward_models, vision
from nrl_trainer.models.hf_mapping import stored_weights
from nrl_trainer.models.megatron import registry
from nrl_trainer.models.model_config import LoadOptions
from nrl_trainer.models.remote_code import RemoteCodeNeededError

_FINGERPRINTED_FILES = (
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "tokenizer*",
    "chat_template.*",
    "model*.safetensors",
)
_TOKENIZER_FIELD = "spec.model.tokenizer"
_GENERATION_CONFIG = "generation_config.json"
_CHECKED_ON_ANY_BACKEND = ("llama", "qwen2", "qwen3", "qwen3_moe")
_END_BYTES = 2**22
_FILES_AT_ONCE = 8


@dataclass(frozen=True)
class Pretrained:
    """A model that has passed preflight: its folder, its tokenizer, and the limits that this run gives it."""

    path: str
    tokenizer: Any
    stop_tokens: list[int]
    max_length: int  # The most tokens in a sample.
    source: Model  # As the spec names it.
    is_reward_model: bool = False  # Whether the run trains it into one.

    @property
    def commit(self) -> str | None:
        """The commit of a model in the hub's cache, or None for any other folder."""
        folder = Path(self.path)
        return folder.name if folder.parent.name == "snapshots" else None

    @property
    def load_options(self) -> LoadOptions:
        return LoadOptions.of(self.source)

    def read_config(self) -> Any:
        return model_config.read(self.path, self.load_options)

    @property
    def vocab_size(self) -> int:
        """The number of the model's logits, which may be more than its tokenizer has tokens."""
        return int(self.read_config().get_text_config().vocab_size)

    @property
    def vocabulary_digest(self) -> str:
        """A digest of what each token id means."""
        return hashlib.sha256(json.dumps(sorted(self.tokenizer.get_vocab().items())).encode()).hexdigest()

    def fingerprint(self, remote: Mapping[str, HubWeightFile] | None = None) -> str:
        """A digest of the config, the tokenizer, any trusted code, and the two ends of each weight file.

        `remote` are the weight files that have not been downloaded. The result is the same as if they had been.
        """
        folder = Path(self.path)
        remote = remote or {}
        paths = [path for pattern in _FINGERPRINTED_FILES for path in folder.glob(pattern) if path.name not in remote]
        paths += [folder / name for pattern in _FINGERPRINTED_FILES for name in remote if fnmatchcase(name, pattern)]
        paths += self._code_files()
        digest = hashlib.sha256()
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            for batch in batched(sorted(paths), _FILES_AT_ONCE):
                for content in pool.map(lambda path: _fingerprinted_bytes(path, remote.get(path.name)), batch):
                    digest.update(content)
        if self.source.tokenizer:
            digest.update(f"{self.vocabulary_digest} {self.tokenizer.chat_template}".encode())
        return digest.hexdigest()

    def tokenizer_files(self) -> dict[str, bytes]:
        """Returns the files from which another process can read the tokenizer, by their names."""
        with tempfile.TemporaryDirectory() as folder:
            self.tokenizer.save_pretrained(folder)
            return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}

    def save_all_but_weights(self, folder: Path, dtype: str) -> None:
        """Writes the configs, the tokenizer and any code of an export."""
        config = self.read_config()
        if self.is_reward_model:
            config = reward_models.as_classifier(config, self.tokenizer.pad_token_id, self.stop_tokens)
        config.dtype = dtype
        config.save_pretrained(folder)
        self._save_tokenizer(folder)
        for file in self._code_files():
            shutil.copyfile(file, folder / file.name)
        if self.source.lora:
            adapter_config = lora.peft_config(self.source.lora, build_meta_model(config), self.source.name, self.commit)
            adapter_config.save_pretrained(folder / "adapter")
        if not self.is_reward_model:
            self._save_generation_config(folder, config)

    def _code_files(self) -> list[Path]:
        return list(Path(self.path).glob(file_patterns.CODE)) if self.source.trust_remote_code else []

    def _save_tokenizer(self, folder: Path) -> None:
        """Saves the tokenizer, or the processor that holds it, with the chat template that the run used."""
        processor = vision.processor_of(self.path)
        if processor and self.source.chat_template:
            processor = copy.copy(processor)
            processor.tokenizer = self.tokenizer
            processor.chat_template = self.tokenizer.chat_template
        (processor or self.tokenizer).save_pretrained(folder)
        if not processor:  # A wrapper that was trained on text keeps its towers, which need these to be served.
            for file in Path(self.path).glob("*processor_config.json"):
                shutil.copyfile(file, folder / file.name)

    def _save_generation_config(self, folder: Path, config: Any) -> None:
        """Saves the model's own generation config, with every token that the run stopped at as an end token."""
        file = Path(self.path, _GENERATION_CONFIG)
        if file.exists():
            settings = json.loads(file.read_bytes())
        else:
            settings = GenerationConfig.from_model_config(config).to_diff_dict()
        # With this mark, transformers may take the end token from config.json instead.
        settings.pop("_from_model_config", None)
        declared = _as_list(settings.get("eos_token_id"))
        if added := [token for token in self.stop_tokens if token not in declared]:
            settings["eos_token_id"] = [*declared, *added]
        (folder / _GENERATION_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")


def _fingerprinted_bytes(path: Path, remote: HubWeightFile | None) -> bytes:
    """Both ends of a weight file, or the whole of any other file."""
    if remote:
        return remote.read(0, _END_BYTES) + remote.read(max(0, remote.size - _END_BYTES), _END_BYTES)
    if path.suffix != ".safetensors":
        return path.read_bytes()
    with path.open("rb") as stream:
        start = stream.read(_END_BYTES)
        stream.seek(max(0, path.stat().st_size - _END_BYTES))
        return start + stream.read()


def read_any_config(model: Model, path: str, options: LoadOptions) -> Any:
    """Reads the transformers config in `path`, whether or not we can train its model."""
    with _reading(model, "config"):
        return model_config.read(path, options)


def read_config(model: Model, path: str) -> Any:
    """Reads the transformers config in `path`. Raises `UserError` for a model that we cannot train."""
    if not Path(path, "config.json").is_file():
        raise UserError(f"spec.model.name: {model.name} has no config.json; name a model in transformers' format")
    config = read_any_config(model, path, LoadOptions.of(model))
    if not architecture.model_class(config):
        reason = f"{config.model_type} is not a causal language model"
        raise UserError(f"spec.model.name: {model.name} cannot be trained: {reason}; choose another model")
    if quantization := quantized_weights.settings_of(Path(path)):
        quantized_weights.require_supported(quantization)
    if model.lora:
        lora.require_targets(model.lora, build_meta_model(config))
    return config


def read_tokenizer(model: Model, path: str, client: HubClient | None = None) -> Any:
    """Reads `model.tokenizer`, or else the one in `path`, which for a vision-language model is its processor's."""
    if model.tokenizer:
        return _read_other_tokenizer(model.tokenizer, path, client)
    with _reading(model, "processor"):
        processor = vision.processor_of(path)
    with _reading(model, "tokenizer"):
        tokenizer = processor.tokenizer if processor else model_config.read_tokenizer(path, LoadOptions.of(model))
    if processor:  # Only its template is sure to know of images.
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    # Where the files are missing, transformers makes some families a tokenizer that knows no text.
    text_tokens = set(tokenizer.encode("a 1", add_special_tokens=False)) - set(tokenizer.all_special_ids)
    if not text_tokens:
        raise UserError(f"spec.model.name: {model.name} has no tokenizer; save one beside its config.json")
    return tokenizer


def _read_other_tokenizer(name: str, model_path: str, client: HubClient | None) -> Any:
    source = Model(name=name)
    try:
        path = fetch(source, client, weights=False)
        tokenizer = read_tokenizer(source, path)
    except RemoteCodeNeededError:
        raise UserError(f"{_TOKENIZER_FIELD}: {name} needs its own code, which only the model's own may") from None
    except UserError as error:
        problems = (problem.replace("spec.model.name", _TOKENIZER_FIELD) for problem in error.problems)
        raise UserError(*problems) from error.__cause__
    if vision.processor_of(path) or vision.processor_of(model_path):
        raise UserError(f"{_TOKENIZER_FIELD}: a vision-language model's tokenizer belongs to its processor; remove it")
    return tokenizer


def require_embeddings(tokenizer: Any, config: Any) -> None:
    """Raises `UserError` if `spec.model.tokenizer` has a token for which the model has no embedding."""
    needed = max(tokenizer.get_vocab().values()) + 1
    vocab_size = config.get_text_config().vocab_size
    if needed > vocab_size:
        raise UserError(
            f"{_TOKENIZER_FIELD}: it has {needed} tokens, and the model has embeddings for {vocab_size}; name a "
            "tokenizer of the model's family"
        )


def context_length(config: Any) -> int | None:
    """The most tokens that a sample may have, if the config says.

    Past its original context, LongRoPE would rescale a whole micro-batch for the sake of its longest sample.
    """
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None)


def max_sample_length(spec: TrainingSpec, config: Any) -> int:
    """The most tokens in a sample of this run. Raises `UserError` if a completion could leave none for its prompt."""
    requested = spec.max_episode_tokens
    context = context_length(config)
    limits = {f"the model's {context} tokens": context} if context else {}
    if spec.workflows:
        limits[f"spec.data.maxTokens, {requested}"] = requested
    for limit, tokens in limits.items():
        if spec.has_engines and spec.rollout.max_new_tokens >= tokens:
            raise UserError(f"spec.rollout.maxNewTokens: leaves no room for a prompt in {limit}; lower it")
    return min(requested, context or requested)


@contextmanager
def _reading(model: Model, part: str) -> Iterator[None]:
    """Turns an error in reading a `part` of the model's files into a `UserError`."""
    try:
        yield
    except (OSError, ValueError, StrictDataclassError) as error:
        if "trust_remote_code" in str(error):  # transformers has no type for this error.
            raise RemoteCodeNeededError(
                f"spec.model.name: {model.name} needs its own code for its {part}; read that code, and if you trust "
                "it, set spec.model.trustRemoteCode"
            ) from None
        raise UserError(one_line(f"spec.model.name: cannot read the {part} of {model.name}: {error}", 400)) from error


def fetch(model: Model, client: HubClient | None = None, *, weights: bool) -> str:
    """Returns the model's folder. The `client` knows the commit that the run is pinned to."""
    if Path(model.name).is_dir():
        if model.revision:
            raise UserError(f"spec.model.revision: {model.name} is a folder, and only a hub model has revisions")
        return str(Path(model.name).resolve())
    if model.name.startswith(("/", ".", "~")):
        raise UserError(f"spec.model.name: there is no folder {model.name}{errors.similar_path_hint(model.name)}")
    return str(models.fetch(model, client or HubClient(), weights=weights))


def build_meta_model(config: Any) -> Any:
    """Builds the model on the meta device, with shapes but no numbers."""
    with torch.device("meta"):
        return architecture.without_unused_towers(architecture.model_class(config)._from_config(config))


def require_weights(
    spec: TrainingSpec, config: Any, weights: weight_files.WeightHeaders, *, with_head: bool = True
) -> None:
    """Raises `UserError` if the files lack a weight, which the ranks would find out only as they load.

    It checks only the models whose weights can have but one name. For the others, the ranks also read other names.
    """
    if config.model_type not in _CHECKED_ON_ANY_BACKEND and not _megatron_has_one_naming(spec, config):
        return
    with torch.device("meta"):
        required = stored_weights(build_meta_model(config))
    if not with_head:
        required = [weight for weight in required if weight.name != weight_files.HEAD]
    elif config.tie_word_embeddings and weight_files.HEAD in weights:
        if spec.training.backend == "megatron":
            weights.require_tied_head()
        required = [
            weight for weight in required if weight.name != weight_files.EMBEDDING or weight_files.EMBEDDING in weights
        ]
    for weight in required:
        weights.require(weight.name, tuple(weight.view.shape))


def _megatron_has_one_naming(spec: TrainingSpec, config: Any) -> bool:
    if spec.training.backend != "megatron" or registry.unsupported_reason(config):
        return False
    description = registry.describe(config)
    return description.has_one_naming and not description.tower_prefix


def declared_stop_tokens(path: str, config: Any, tokenizer: Any) -> list[int]:
    """The end tokens that the model's files name. Chat models often name the end of a turn in just one of them."""
    sources = [tokenizer] if config is None else [tokenizer, config, config.get_text_config()]
    if Path(path, _GENERATION_CONFIG).exists():
        sources.append(GenerationConfig.from_pretrained(path))
    return sorted({token for source in sources for token in _as_list(getattr(source, "eos_token_id", None))})


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())
