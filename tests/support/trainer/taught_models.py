"""Tiny models that plain PyTorch has taught a few conversations, for tests that need more than random text."""

import torch
from transformers import AutoTokenizer

from tests.support.common import tiny_model
from tests.support.trainer import naive


def taught_model(folder, conversations, steps=60, **settings):
    """Returns the folder of a model that answers each prompt with the completions that `conversations` pair it with."""
    tiny_model(folder, **settings)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}], tokenize=False
        )
        for prompt, completion in conversations
    ]
    rows = [torch.tensor(tokenizer.encode(text, add_special_tokens=False)) for text in texts]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    model = naive.load(folder)
    adam = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(steps):
        adam.zero_grad()
        model(input_ids=labels.clamp(min=0), labels=labels).loss.backward()
        adam.step()
    model.save_pretrained(folder)
    return folder
