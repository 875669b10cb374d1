"""Two rewards, one with verl's signature and one with TRL's."""

import asyncio
import re
import zlib


def compute_score(data_source, solution_str, ground_truth, extra_info=None, within=10):
    """Scores one completion, as verl calls a reward. Each number beside `score` gets a curve too."""
    numbers = re.findall(r"\d{1,9}", solution_str)
    distance = abs(int(numbers[-1]) - int(ground_truth)) if numbers else within
    return {"score": max(0, 1 - distance / within), "numbers": len(numbers)}


async def variety(completions):
    """Scores all completions at once, as TRL calls a reward. One that repeats itself compresses well, and scores low.

    A call to a service would go here.
    """
    texts = [completion.encode() for completion in completions]
    compressed_texts = await asyncio.gather(*(asyncio.to_thread(zlib.compress, text) for text in texts))
    return [len(compressed) / (len(text) + 16) for compressed, text in zip(compressed_texts, texts, strict=True)]
