"""Small tokenizers, and a run's data sets as the preflight builds them."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.preflight.data import DataChecks
from nrl_trainer.preflight.findings import Findings
from tests.support.common import spec, tiny_tokenizer

SFT, DPO = ({"algorithm": {"name": name}, "rewards": None} for name in ("sft", "dpo"))
CHATML = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
plain_tokenizer = cache(tiny_tokenizer)


@cache
def byte_tokenizer(template=CHATML, special=("<|im_start|>", "<|im_end|>")):
    """Returns a tokenizer with a token for each byte, which can write any text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(
        models.BPE({byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(list(special))
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def real_template_tokenizer(name):
    """Returns a byte tokenizer with a real model's template, of those that TRL keeps."""
    template = Path(find_spec("trl").origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()
    marks = re.findall(r"<\|\w+\|>|<\uff5c[^<>]+\uff5c>|<\w+_of_turn>|\[/?[A-Z_]+\]", template)
    return byte_tokenizer(template, tuple(sorted(set(marks))))


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **extra):
    return {"role": "assistant", "content": content, **extra}


def data_sets(path=None, kind=None, tokenizer=None, *, columns=None, context=None, cache=None, seed=0, **data):
    train = {"path": str(path), "columns": columns} if path else None
    changes = {"data": {"train": train, **data}, "training": {"seed": seed}} | (kind or {})
    findings = Findings()
    checks = DataChecks(spec(**changes), CodeSnapshot(), findings, cache)
    checks.read(lambda _: None)
    sets = checks.render(tokenizer or plain_tokenizer(), context)
    findings.raise_if_any()
    return sets


def marked(tokenizer, sample):
    """Returns a sample's text, with what is learned in square brackets."""
    runs = [(False, [*sample.prompt])]
    for token, in_loss in zip(sample.completion.tokens, sample.completion.loss_mask, strict=True):
        if in_loss != runs[-1][0]:
            runs.append((in_loss, []))
        runs[-1][1].append(token)
    return "".join(f"[{tokenizer.decode(tokens)}]" if in_loss else tokenizer.decode(tokens) for in_loss, tokens in runs)
