"""What rewards and a judge's caller read of a completion."""

import pytest

from nrl_trainer.data.chat.completion_text import CompletionDecoder
from tests.support.trainer.rows import byte_tokenizer

HARMONY = ("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|return|>")
GEMMA = ("<|channel>", "<channel|>", "<turn|>")


@pytest.mark.parametrize(
    ("special_tokens", "completion", "text"),
    [
        (
            HARMONY,
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes<|return|>",
            "<think>Hm.</think>Yes",
        ),
        (HARMONY, "<|channel|>analysis<|message|>Hm", "<think>Hm"),
        (GEMMA, "<|channel>thought\nHm.<channel|>Yes<turn|>", "<think>Hm.</think>Yes"),
        (("[THINK]", "[/THINK]", "[END]"), "[THINK]Hm.[/THINK]Yes[END]", "[THINK]Hm.[/THINK]Yes"),
    ],
)
def test_the_thinking_stays_apart_from_the_answer(special_tokens, completion, text):
    tokenizer = byte_tokenizer("".join(special_tokens), special_tokens)
    tokens = tokenizer.encode(completion, add_special_tokens=False)
    assert CompletionDecoder(tokenizer, stop_tokens=[]).text(tokens) == text
