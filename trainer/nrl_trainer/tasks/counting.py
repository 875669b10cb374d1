"""Say back the one number in a sentence. A model of 135M parameters learns it in a dozen steps."""

import re

_THINGS = ("lamps", "apples", "books", "chairs", "coins", "pencils", "hats", "boats", "keys", "cups")


def rows() -> list[dict[str, object]]:
    return [
        {"prompt": f"I have {count} {things}. How many?", "answer": str(count)}
        for count in range(10, 100)
        for things in _THINGS
    ]


def reward(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """1 when the right number is the only number in the reply."""
    return [float(re.findall(r"\d+", text) == [right]) for text, right in zip(completions, answer, strict=True)]
