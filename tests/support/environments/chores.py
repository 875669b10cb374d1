"""A verifiers task set for tests, which is scored by a file in the agent's runtime. It runs in verifiers' venv."""

import verifiers.v1 as vf


class Chore(vf.Task[vf.TaskData]):
    async def setup(self, runtime):
        await runtime.write("note.txt", b"buy milk")

    @vf.reward
    async def edited(self, runtime) -> float:
        return float(await runtime.read("note.txt") == b"buy bread")


class Chores(vf.Taskset[Chore, vf.TasksetConfig]):
    def load(self):
        yield Chore(vf.TaskData(prompt="Make it bread.", workdir="/sandbox/chore"), self.config.task)
        yield Chore(vf.TaskData(prompt="Make it bread.", workdir="/usr/bin"), self.config.task)


__all__ = ["Chores"]
