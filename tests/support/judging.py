"""A tiny judge, and rewards that show where they ran."""

import torch
from transformers import AutoModelForCausalLM

from tests.support.common import tiny_model, tiny_tokenizer

PROBES = """
import os, random, signal, time
from pathlib import Path

def lucky(solution_str):
    print("Scoring a reply")
    time.sleep(float(os.environ.get("SECONDS_A_REPLY", 0)))
    return {"score": random.random(), "process": os.getpid()}

def dies_once(completions, mark):
    try:
        Path(mark).unlink()
    except FileNotFoundError:
        return [0] * len(completions)
    os.kill(os.getpid(), signal.SIGKILL)

async def asks(solution_str, auxiliary_models):
    (verdict,) = await auxiliary_models["teacher"].ask_async([solution_str])
    return int(verdict)
"""


def tiny_judge(folder):
    """It answers anything with a digit, and which one depends on the question."""
    tiny_model(folder, max_position_embeddings=1024, initializer_range=0.5)
    model = AutoModelForCausalLM.from_pretrained(folder)
    digits = tiny_tokenizer().convert_tokens_to_ids(list("0123456789"))
    head = model.lm_head.weight.detach()
    signed = torch.cat([head[digits[:5]], -head[digits[:5]]])  # So that some digit is likelier than all else.
    head.zero_()[digits] = signed
    model.save_pretrained(folder)
    for path in [folder, *folder.iterdir()]:
        path.chmod(0o755)
    return folder


def verdict(model, question):
    tokenizer = tiny_tokenizer()
    tokens = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    return int(tokenizer.decode(model(torch.tensor([tokens["input_ids"]])).logits[0, -1].argmax()))
