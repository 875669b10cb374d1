"""Finds the model's files, and refuses a model that we would train wrongly."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from nrl_api.errors import UserError, one_line
from nrl_api.spec import Model, TrainingSpec
from nrl_trainer.backends.megatron.families import FAMILIES
from nrl_trainer.hub_files import PATTERNS, WITHOUT_WEIGHTS
from nrl_trainer.layout import model_problems
from nrl_trainer.weights import files
from nrl_trainer.weights.stored import stored_weights

_DEFINING = ("config.json", "generation_config.json", "tokenizer*", "chat_template.*", "model*.safetensors")
_SAMPLE_BYTES = 2**22


@dataclass(frozen=True)
class Pretrained:
    path: str
    tokenizer: Any
    stop_tokens: list[int]
    max_length: int

    @classmethod
    def open(cls, spec: TrainingSpec, commit: str | None = None) -> "Pretrained":
        """`commit` is the one that the run began with, since a branch may have moved."""
        # Before the weights, which can take an hour to come.
        config = checked_config(spec, fetch(spec.model, commit, weights=False))
        path = fetch(spec.model, commit, weights=True)
        with _reading(spec.model):
            tokenizer = AutoTokenizer.from_pretrained(path)
        _require_weights(spec, config, Path(path))
        wanted = spec.data.max_prompt_tokens + spec.rollout.max_new_tokens
        context = getattr(config, "max_position_embeddings", wanted)
        # Past its original context, LongRoPE would rescale a whole pack for the sake of its longest sample.
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            context = rope["original_max_position_embeddings"]
        if spec.rollout.max_new_tokens >= context:
            raise UserError(f"spec.rollout.maxNewTokens: leaves no room for a prompt in the model's {context} tokens")
        return cls(path, tokenizer, _stop_tokens(path, config, tokenizer), min(wanted, context))

    @property
    def commit(self) -> str | None:
        """Of a model in the hub's cache."""
        folder = Path(self.path)
        return folder.name if folder.parent.name == "snapshots" else None

    def fingerprint(self) -> str:
        """Of the config, the tokenizer and the weights. Both ends of a weight file tell it from any other model's."""
        digest = hashlib.sha256()
        for file in sorted(path for pattern in _DEFINING for path in Path(self.path).glob(pattern)):
            with file.open("rb") as stream:
                if file.suffix == ".safetensors":
                    digest.update(stream.read(_SAMPLE_BYTES))
                    stream.seek(max(0, file.stat().st_size - _SAMPLE_BYTES))
                digest.update(stream.read())
        return digest.hexdigest()

    def save_all_but_weights(self, folder: Path, dtype: str) -> None:
        config = AutoConfig.from_pretrained(self.path)
        config.dtype = dtype
        config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if (generation := Path(self.path, "generation_config.json")).exists():
            (folder / generation.name).write_bytes(generation.read_bytes())


def checked_config(spec: TrainingSpec, path: str) -> Any:
    with _reading(spec.model):
        config = AutoConfig.from_pretrained(path)
    if reason := _unsupported(config):
        raise UserError(f"spec.model.name: {spec.model.name} cannot be trained: {reason}")
    if problems := model_problems(spec, config):
        raise UserError(*problems)
    return config


@contextmanager
def _reading(model: Model) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(one_line(f"spec.model.name: cannot read {model.name}: {error}", 400)) from error


def fetch(model: Model, commit: str | None = None, *, weights: bool) -> str:
    """Returns the model's folder."""
    if Path(model.name).is_dir():
        if model.revision:
            raise UserError(f"spec.model.revision: {model.name} is a folder, and only a hub model has revisions")
        return str(Path(model.name).resolve())
    if model.name.startswith(("/", ".", "~")):
        raise UserError(f"spec.model.name: there is no folder {model.name}")
    try:
        patterns = PATTERNS if weights else WITHOUT_WEIGHTS
        return str(huggingface_hub.snapshot_download(model.name, revision=commit or model.revision, **patterns))
    except (OSError, ValueError) as error:
        raise UserError(one_line(f"spec.model.name: cannot download {model.name}: {error}", 400)) from error


def _require_weights(spec: TrainingSpec, config: Any, folder: Path) -> None:
    """What the ranks would find out only as they load. Of other families, transformers also reads older names."""
    with torch.device("meta"):
        wanted = stored_weights(AutoModelForCausalLM.from_config(config))
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    with files.opened(folder) as weights:
        if config.model_type not in FAMILIES:
            return
        if config.tie_word_embeddings and head in weights:
            if spec.training.backend == "megatron" and not (embedding in weights and weights.equal(embedding, head)):
                raise UserError(
                    f"spec.model.name: its config.json ties {head} to {embedding}, but its files do not; "
                    "mend tie_word_embeddings, or use fsdp"
                )
            wanted = [each for each in wanted if each.name != embedding or embedding in weights]
        for each in wanted:
            weights.require(each.name, tuple(each.view.shape))


def _unsupported(config: Any) -> str | None:
    """Samples are packed into one sequence, and only attention that we supply keeps them apart."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.get_text_config() is not config:
        return f"{config.model_type} is not a text-only causal language model"
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if layers or architecture._is_stateful or not architecture._supports_attention_backend:
        return f"the layers of {config.model_type} cannot keep packed samples apart"
    if not architecture._supports_sdpa or getattr(config, "attn_logit_softcapping", None):
        return f"{config.model_type} does not use plain scaled dot-product attention"
    if getattr(config, "quantization_config", None):
        return "its weights are quantized"
    return None


def _stop_tokens(path: str, config: Any, tokenizer: Any) -> list[int]:
    """Chat models often name the end of a turn in just one of these three places."""
    sources = [config, tokenizer]
    if Path(path, "generation_config.json").exists():
        sources.append(GenerationConfig.from_pretrained(path))
    found: set[int] = set()
    for source in sources:
        if (ids := getattr(source, "eos_token_id", None)) is not None:
            found.update([ids] if isinstance(ids, int) else ids)
    return sorted(found)
