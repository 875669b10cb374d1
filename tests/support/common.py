"""Manifests, tiny models and data for tests of every kind."""

import hashlib
import json
import shutil
import sys
from pathlib import Path

from nrl_api.schema import yaml_text
from nrl_api.spec.training_spec import spec_model_for
from nrl_operator.manifests.merge import merge

CHECKOUT = Path(__file__).resolve().parents[2]
PROFILES = {path.stem: path for path in sorted(CHECKOUT.glob("examples/site/*.yaml"))}
_RUNS = (path for path in sorted(CHECKOUT.glob("examples/**/*.yaml")) if path not in PROFILES.values())
EXAMPLES = {str(path.relative_to(CHECKOUT / "examples")): path for path in _RUNS}
SHARED_DATA = CHECKOUT.parent / "shared/data"
PLUGIN = Path(sys.executable).with_name("kubectl-nrl")
SPEC = {
    "model": {"name": "org/model"},
    "data": {"train": {"path": "org/data"}},
    "rewards": [{"name": "math"}],
    "storage": {"claimName": "nrl-workspace"},
}
PROGRAM = {"entrypoint": ["python", "train.py"], "model": None, "data": None, "rewards": None}
AS_PROGRAM = PROGRAM | dict.fromkeys(("algorithm", "training", "rollout", "checkpoints"))  # For a `tiny_run`.
AWKWARD = ["a b", "$HOME", "$(id)", "`id`", "", "'\"", "é\n*", "--flag=;"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
REWARDS = """
import os, threading, time

def vowels(completions, **_):
    time.sleep(float(os.environ.get("SECONDS_A_STEP", 0)))
    return [sum(letter in "aeiou" for letter in text) / 8 for text in completions]

def broken(completions, **_):
    threading.Thread(target=time.sleep, args=[3600]).start()
    raise RuntimeError(f"the grader is down: {os.environ.get('REASON')}")
"""


def manifest(name="demo", **changes):
    return {"apiVersion": "nrl.dev/v1alpha1", "kind": "RLRun", "metadata": {"name": name}, "spec": merge(SPEC, changes)}


def spec(base=None, /, **changes):
    document = merge(merge(SPEC, base or {}), changes)
    return spec_model_for(document).model_validate(document)


def write_manifest(path, document):
    path.write_text(yaml_text.dump(document))
    return path


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Orders:
    """For `saboteur.reward`. Until `hurry`, a step takes over a second."""

    def __init__(self, folder):
        self.folder = folder
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        folder.chmod(0o777)
        (folder / "slowly").touch()

    def give(self, fault, times="once"):
        draft = self.folder / "draft"
        draft.write_text(times)
        draft.rename(self.folder / f"do-{fault}")

    @property
    def carried_out(self):
        return not any(self.folder.glob("do-*"))

    def hurry(self):
        for name in ("slowly", "hold"):
            (self.folder / name).unlink(missing_ok=True)


def flip_a_bit(checkpoint):
    file = max(checkpoint.glob("*.distcp"))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def outcome(directory):
    """What must be the same, bit for bit, however often a run was interrupted."""
    rows = [[row[name] for name in ("step", "reward", "loss", "gradNorm")] for row in directory.metrics()]
    return rows, hashlib.sha256((directory.model / "model.safetensors").read_bytes()).hexdigest()


def tiny_tokenizer(chat_template=CHAT_TEMPLATE):
    """A token for each character. Like Llama's, it puts a BOS token before plain text."""
    from tokenizers import Tokenizer, decoders, models, processors
    from transformers import PreTrainedTokenizerFast

    symbols = ["<s>", "</s>", "<unk>", *"abcdefghijklmnopqrstuvwxyz0123456789 :+?."]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, [], unk_token="<unk>"))
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=chat_template
    )


def tiny_model(folder, family="llama", **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = tiny_tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 256}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = AutoConfig.for_model(family, **(sizes | heads | tokens | {"initializer_range": 0.1} | settings))
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def tiny_project(folder):
    """A model, data and rewards, as a researcher's folder holds them."""
    tiny_model(folder / "model", tie_word_embeddings=True)
    write_rows(folder / "sums.jsonl", [{"question": f"{n}+{n}?", "answer": str(2 * n)} for n in range(10)])
    (folder / "graders.py").write_text(REWARDS)
    shutil.copy(Path(__file__).with_name("saboteur.py"), folder)
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o755)
    return folder


def tiny_run(name="tiny", folder=".", **changes):
    base = {
        "model": {"name": f"{folder}/model", "dtype": "float32"},
        "algorithm": {"groupSize": 4},
        "data": {"train": {"path": f"{folder}/sums.jsonl"}, "maxPromptTokens": 32},
        "rewards": [{"name": "graders:vowels"}],
        "training": {"steps": 4, "batchSize": 3, "learningRate": 0.003},
        "rollout": {"engine": "transformers", "maxNewTokens": 8},
        "checkpoints": {"everySteps": 2, "keep": 2},
    }
    return merge(manifest(name, **base), {"spec": changes})
