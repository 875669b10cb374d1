"""A tiny model that has been taught to call the example's calculator some of the time."""

import json
import random

from tests.support.common import CHECKOUT
from tests.support.trainer.rows import byte_tokenizer

EXAMPLE = CHECKOUT / "examples/calculator"
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}{% endfor %}"
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
_TOOL = "calculate: Works out arithmetic exactly."
_SYSTEM = "End with the number."
# A token each, so that a few updates teach them.
_OPENING = '<tool_call>{"name": "calculate", "arguments": {"expression": "'
_CLOSING = '"}}</tool_call>'


def tool_model(folder):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = byte_tokenizer(TEMPLATE, special=())
    tokenizer.add_tokens([_OPENING, _CLOSING, _TOOL, _SYSTEM])
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 512}
    tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=2, **sizes, **tokens))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    draw = random.Random(0)
    questions = [json.loads(line)["question"] for line in (EXAMPLE / "sums.jsonl").read_text().splitlines()]

    def conversation():
        text = f"{_TOOL}<s>s:{_SYSTEM}</s><s>u:{draw.choice(questions)}</s><s>a:"
        while draw.random() < 0.5:
            a = draw.randint(1, 9)
            b = draw.randint(1, 9)
            text += f"{_OPENING}{a}*{b}{_CLOSING}</s><s>t:{a * b}</s><s>a:"
        return torch.tensor(tokenizer.encode(f"{text}={draw.randint(1, 9)}</s>"))

    for _ in range(150):
        labels = torch.nn.utils.rnn.pad_sequence([conversation() for _ in range(6)], True, -100)
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
