"""Measures the driver's share of a core while a thousand episodes are in flight. It needs no cluster.

Ray, the scheduler, the episode workers, the tokenizer and the engine's actor are the real ones. The engine is scripted:
it answers each request after a fixed time.
"""

import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

from transformers import AutoTokenizer

from bench.measurement import Measurement
from bench.work import MODEL
from nrl_api.protocol.job_config import TRAINER_ENVIRONMENT, TrainingJobConfig
from nrl_api.spec.training_spec import TrainingSpec
from nrl_pod.node_agent.agent_group import NodeAgentGroup
from nrl_trainer.actors import placement
from nrl_trainer.actors.calls import remote, result_of
from nrl_trainer.actors.engine_worker import EngineWorker
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.engines.engine_loop import EngineLoop
from nrl_trainer.experience import Prompt
from nrl_trainer.rollout.episodes.scheduler import EpisodeScheduler
from nrl_trainer.rollout.episodes.worker import EpisodeWorkerConfig
from nrl_trainer.rollout.episodes.worker_pool import EpisodeWorkerPool
from nrl_trainer.rollout.router import EngineRouter
from nrl_trainer.rollout.sampler import RolloutRequest
from nrl_trainer.rollout.workflows.session import AsyncSession
from nrl_trainer.samples import Completion, Request

_IN_FLIGHT = 1000
_GROUP_SIZE = 8
_PROMPTS = 375  # Three times as many episodes as are in flight.
_TURNS = 4
_TURN_SECONDS = 2
_STEP_SECONDS = 0.02
_CHECKOUT = Path(__file__).parents[1]
_SPEC = {
    "model": {"name": MODEL},
    "data": {"train": {"path": "rows.jsonl"}},
    "workflow": {"name": "bench.episodes:converse", "concurrency": _IN_FLIGHT},
    "rollout": {"maxStaleness": 1},  # As on GPUs, no episode waits for another.
}


async def converse(episode: AsyncSession) -> float:
    for turn in range(_TURNS):
        await episode.chat(f"The result of step {turn} is " + "a long line of output, " * 10)
    return 1


class _ScriptedEngine:
    """Answers each request with the same tokens, after `_TURN_SECONDS`."""

    def __init__(self, tokens: list[int]) -> None:
        self.most_in_flight = 0
        self._completion = Completion(tokens, [-1.0] * len(tokens))
        self._due_times: dict[str, float] = {}

    def add_requests(self, requests: Mapping[str, Request]) -> None:
        self._due_times |= dict.fromkeys(requests, time.monotonic() + _TURN_SECONDS)
        self.most_in_flight = max(self.most_in_flight, len(self._due_times))

    def step(self) -> dict[str, Completion]:
        time.sleep(_STEP_SECONDS)
        now = time.monotonic()
        due = [request_id for request_id, due_time in self._due_times.items() if due_time <= now]
        for request_id in due:
            del self._due_times[request_id]
        return dict.fromkeys(due, self._completion)


class _ScriptedEngineWorker(EngineWorker):
    def start_scripted(self, tokens: list[int]) -> None:
        self._engine = _ScriptedEngine(tokens)
        self.engine_loop = EngineLoop(lambda: self._engine)  # type: ignore[arg-type, return-value]

    def most_in_flight(self) -> int:
        return self._engine.most_in_flight


def measure() -> Iterator[Measurement]:
    os.environ.update(TRAINER_ENVIRONMENT)
    spec = TrainingSpec.model_validate(_SPEC)
    chat = ChatRenderer(spec.data, AutoTokenizer.from_pretrained(MODEL))
    question = "Work out the next step. " * 40
    prompt = Prompt("a row", question, chat.encode(chat.render(chat.messages_of(question), generate=True)), {})
    request = RolloutRequest([prompt] * _PROMPTS, _GROUP_SIZE, seed=())
    import_path = os.pathsep.join(filter(None, [str(_CHECKOUT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        job_config = TrainingJobConfig(
            name="bench", attempt=1, spec=spec, run_directory=folder, channel=folder, door=folder, local=True
        )
        with placement.connected(job_config, {"PYTHONPATH": import_path}):
            config = EpisodeWorkerConfig(spec, _CHECKOUT, Path(folder), chat, 4096, None, Path(folder), num_workers=1)
            pool = EpisodeWorkerPool(config, NodeAgentGroup(Path(folder), []), local=True)
            (engine,) = placement.fill_pods(_ScriptedEngineWorker, "trainer", spec.cluster.trainer, gpus_each=1)
            tokens = chat.encode("Let me look at the next file. " * 25 + chat.tokenizer.eos_token)
            result_of(remote(engine.actor, _ScriptedEngineWorker.start_scripted, tokens))
            pool.wait_until_ready()
            with closing(EpisodeScheduler(spec, EngineRouter([engine.actor]), pool)) as scheduler:
                began = time.monotonic()
                cpu_before = time.process_time()
                scheduler.submit(request)
                while (groups := scheduler.poll(request).groups) is None:
                    pass
                seconds = time.monotonic() - began
                cpu_seconds = time.process_time() - cpu_before
            most_in_flight = result_of(remote(engine.actor, _ScriptedEngineWorker.most_in_flight))

    num_episodes = sum(len(group.episodes) for group in groups)
    yield Measurement("Episodes that ended", "", [num_episodes], at_least=_PROMPTS * _GROUP_SIZE)
    yield Measurement("The most turns at the engine at once", "", [most_in_flight], at_least=_IN_FLIGHT)
    yield Measurement("Turns of one episode worker", "a second", [num_episodes * _TURNS / seconds])
    yield Measurement("The driver, with 1,000 episodes in flight", "cores", [cpu_seconds / seconds], at_most=0.5)
