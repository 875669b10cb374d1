import asyncio
import re
import zlib


def compute_score(data_source, solution_str, ground_truth, extra_info=None, within=10):
    """As verl calls it, for one reply. Each number beside `score` gets a curve too."""
    numbers = re.findall(r"\d{1,9}", solution_str)
    distance = abs(int(numbers[-1]) - int(ground_truth)) if numbers else within
    return {"score": max(0, 1 - distance / within), "numbers": len(numbers)}


async def variety(completions):
    """As TRL calls it, for all replies. A reply that repeats itself packs small. A call to a service would go here."""
    packed = await asyncio.gather(*(asyncio.to_thread(zlib.compress, text.encode()) for text in completions))
    return [len(small) / (len(text.encode()) + 16) for small, text in zip(packed, completions, strict=True)]
