"""Finds the model's files, and refuses a model that we would train wrongly."""

import copy
import hashlib
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
)

from nrl_api.errors import UserError, either, one_line
from nrl_api.spec.root import TrainingSpec
from nrl_api.spec.training import Model
from nrl_trainer.hub import errors, models, weight_files
from nrl_trainer.hub.client import HubClient
from nrl_trainer.hub.remote_weights import HubWeightFile
from nrl_trainer.models import lora, vision
from nrl_trainer.models.hf_mapping import stored_weights
from nrl_trainer.models.megatron_families import FAMILIES

_DEFINING = (
    *("config.json", "generation_config.json", "*processor_config.json"),
    *("tokenizer*", "chat_template.*", "model*.safetensors"),
)
_GENERATION_CONFIG = "generation_config.json"
_SAMPLE_BYTES = 2**22
_FILES_AT_ONCE = 8


@dataclass(frozen=True)
class Pretrained:
    path: str
    tokenizer: Any
    stop_tokens: list[int]
    max_length: int
    source: Model

    @property
    def commit(self) -> str | None:
        """Of a model in the hub's cache."""
        folder = Path(self.path)
        return folder.name if folder.parent.name == "snapshots" else None

    @property
    def vocabulary_digest(self) -> str:
        """A digest of what each token id means."""
        return hashlib.sha256(json.dumps(sorted(self.tokenizer.get_vocab().items())).encode()).hexdigest()

    def fingerprint(self, remote: Mapping[str, HubWeightFile] | None = None) -> str:
        """Of the config, the tokenizer and the weights. Both ends of a weight file tell it from any other model's.

        `remote` are the weight files that have not been downloaded. The result is the same as if they had been.
        """
        folder = Path(self.path)
        remote = remote or {}
        paths = [path for pattern in _DEFINING for path in folder.glob(pattern) if path.name not in remote]
        paths += [folder / name for pattern in _DEFINING for name in remote if fnmatchcase(name, pattern)]
        digest = hashlib.sha256()
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            for batch in batched(sorted(paths), _FILES_AT_ONCE):
                for sample in pool.map(lambda path: _sample(path, remote.get(path.name)), batch):
                    digest.update(sample)
        return digest.hexdigest()

    def save_all_but_weights(self, folder: Path, dtype: str) -> None:
        config = AutoConfig.from_pretrained(self.path)
        config.dtype = dtype
        config.save_pretrained(folder)
        self._save_tokenizer(folder)
        if wanted := self.source.lora:
            lora.peft_config(wanted, build_meta_model(config), self.source.name, self.commit).save_pretrained(
                folder / "adapter"
            )
        self._save_generation_config(folder, config)

    def _save_tokenizer(self, folder: Path) -> None:
        """With the chat template that the run used."""
        processor = vision.processor_of(self.path)
        if processor and self.source.chat_template:
            processor = copy.copy(processor)
            processor.tokenizer = self.tokenizer
            processor.chat_template = self.tokenizer.chat_template
        (processor or self.tokenizer).save_pretrained(folder)

    def _save_generation_config(self, folder: Path, config: Any) -> None:
        """The model's own, with every token that the run stopped at as an end token."""
        file = Path(self.path, _GENERATION_CONFIG)
        if file.exists():
            settings = json.loads(file.read_bytes())
        else:
            settings = GenerationConfig.from_model_config(config).to_diff_dict()
        # With this mark, transformers may take the end token from config.json instead.
        settings.pop("_from_model_config", None)
        own = _listed(settings.get("eos_token_id"))
        if added := [token for token in self.stop_tokens if token not in own]:
            settings["eos_token_id"] = [*own, *added]
        (folder / _GENERATION_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")


def _sample(path: Path, remote: HubWeightFile | None) -> bytes:
    """Both ends of a weight file, or the whole of any other file."""
    if remote:
        return remote.read(0, _SAMPLE_BYTES) + remote.read(max(0, remote.size - _SAMPLE_BYTES), _SAMPLE_BYTES)
    if path.suffix != ".safetensors":
        return path.read_bytes()
    with path.open("rb") as stream:
        start = stream.read(_SAMPLE_BYTES)
        stream.seek(max(0, path.stat().st_size - _SAMPLE_BYTES))
        return start + stream.read()


def read_config(model: Model, path: str) -> Any:
    if not Path(path, "config.json").is_file():
        raise UserError(f"spec.model.name: {model.name} has no config.json; name a model in transformers' format")
    with _reading(model, "config"):
        config = AutoConfig.from_pretrained(path, trust_remote_code=False)
    if reason := _unsupported(config):
        raise UserError(f"spec.model.name: {model.name} cannot be trained: {reason}; choose another model")
    if model.lora:
        lora.require_targets(model.lora, build_meta_model(config))
    return config


def read_tokenizer(model: Model, path: str) -> Any:
    with _reading(model, "processor"):
        processor = vision.processor_of(path)
    with _reading(model, "tokenizer"):
        tokenizer = processor.tokenizer if processor else AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    if processor:  # Only its template is sure to know of images.
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    # Where the files are missing, transformers makes some families a tokenizer that knows no text.
    if not set(tokenizer.encode("a 1", add_special_tokens=False)) - set(tokenizer.all_special_ids):
        raise UserError(f"spec.model.name: {model.name} has no tokenizer; save one beside its config.json")
    return tokenizer


def context_length(config: Any) -> int | None:
    """Past its original context, LongRoPE would rescale a whole pack for the sake of its longest sample."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None)


def max_sample_length(spec: TrainingSpec, config: Any) -> int:
    wanted = spec.max_episode_tokens
    context = context_length(config)
    limits = {f"the model's {context} tokens": context} if context else {}
    if spec.workflow:
        limits[f"spec.data.maxTokens, {wanted}"] = wanted
    for limit, tokens in limits.items():
        if spec.has_engines and spec.rollout.max_new_tokens >= tokens:
            raise UserError(f"spec.rollout.maxNewTokens: leaves no room for a prompt in {limit}; lower it")
    return min(wanted, context or wanted)


@contextmanager
def _reading(model: Model, part: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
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
    """The model, with shapes but no numbers."""
    with torch.device("meta"):
        return vision.model_class(config).from_config(config)


def require_weights(
    spec: TrainingSpec, config: Any, weights: weight_files.WeightHeaders, *, with_head: bool = True
) -> None:
    """What the ranks would find out only as they load. Of other families, transformers also reads older names."""
    if config.model_type not in FAMILIES:
        return
    with torch.device("meta"):
        wanted = stored_weights(build_meta_model(config))
    if not with_head:
        wanted = [weight for weight in wanted if weight.name != weight_files.HEAD]
    elif config.tie_word_embeddings and weight_files.HEAD in weights:
        if spec.training.backend == "megatron":
            weights.require_tied_head()
        wanted = [
            weight for weight in wanted if weight.name != weight_files.EMBEDDING or weight_files.EMBEDDING in weights
        ]
    for weight in wanted:
        weights.require(weight.name, tuple(weight.view.shape))


def _unsupported(config: Any) -> str | None:
    """Samples are packed into one sequence, and only attention that we supply keeps them apart."""
    text = config.get_text_config()
    if config.model_type in vision.FAMILIES:
        architecture = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    elif type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and text is config:
        architecture = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    else:
        return f"{config.model_type} is not a text-only causal language model, nor {either(vision.FAMILIES)}"
    layers = set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if layers or architecture._is_stateful or not architecture._supports_attention_backend:
        return f"the layers of {config.model_type} cannot keep packed samples apart"
    if not architecture._supports_sdpa or getattr(text, "attn_logit_softcapping", None):
        return f"{config.model_type} does not use plain scaled dot-product attention"
    if getattr(config, "quantization_config", None):
        return "its weights are quantized"
    return None


def declared_stop_tokens(path: str, config: Any, tokenizer: Any) -> list[int]:
    """The end tokens that the model's files name. Chat models often name the end of a turn in just one of them."""
    sources = [tokenizer] if config is None else [tokenizer, config, config.get_text_config()]
    if Path(path, _GENERATION_CONFIG).exists():
        sources.append(GenerationConfig.from_pretrained(path))
    return sorted({token for source in sources for token in _listed(getattr(source, "eos_token_id", None))})


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())
