"""A task set of verifiers, in which the model spells a word backwards. It knows nothing of nrl."""

import random
import string
from difflib import SequenceMatcher

import verifiers.v1 as vf


class WordData(vf.TaskData):
    word: str


class ReverseTask(vf.Task[WordData]):
    @vf.reward
    async def similarity(self, trace) -> float:
        return SequenceMatcher(None, trace.last_reply, self.data.word[::-1]).ratio()


class ReverseWords(vf.Taskset[ReverseTask, vf.TasksetConfig]):
    def load(self):
        draw = random.Random(0)
        for _ in range(600):
            word = "".join(draw.choices(string.ascii_lowercase, k=5))
            yield ReverseTask(WordData(prompt=f"Write {word} backwards, and no more.", word=word), self.config.task)


__all__ = ["ReverseWords"]
