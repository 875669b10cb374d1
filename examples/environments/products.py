"""Generated data: nrl calls `row` with each row's number."""

import random


def row(number: int) -> dict[str, str]:
    draw = random.Random(number)
    first = draw.randint(11, 999)
    second = draw.randint(11, 999)
    return {"prompt": f"What is {first} * {second}? End with the number.", "answer": str(first * second)}
