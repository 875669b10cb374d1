"""A verifiers environment for tests, whose user asks a second time. It runs in verifiers' venv."""

import asyncio

import verifiers.v1 as vf


class QuizTask(vf.Task[vf.TaskData]):
    @vf.reward(weight=2.0)
    async def right(self, trace) -> float:
        if self.data.name == "broken":
            raise RuntimeError("the grader is down")
        if self.data.name == "slow":
            await asyncio.sleep(5)
        if self.data.name == "judged":
            await vf.Judge(vf.JudgeConfig()).complete("Is it right?")
        return float("4" in trace.last_reply)

    @vf.metric
    async def turns(self, trace) -> float:
        return trace.num_turns


class Quiz(vf.Taskset[QuizTask, vf.TasksetConfig]):
    def load(self):
        for name in ("plain", "broken", "slow", "twice", "judged"):
            yield QuizTask(vf.TaskData(name=name, prompt="2+2?"), self.config.task)


class QuizConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig(harness={"id": "null"}, timeout={"scoring": 2})


class QuizEnv(vf.Env[QuizConfig]):
    async def run(self, task, agents):
        async with agents.agent.interaction(task) as interaction:
            await interaction.turn()
            await interaction.turn("Sure?")
        if task.data.name == "twice":
            await agents.agent.run(task)


__all__ = ["Quiz", "QuizEnv"]
