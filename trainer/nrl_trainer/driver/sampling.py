"""Starts what a run's rollouts need besides the engines, and chooses the sampler for its data sets."""

from collections.abc import Callable

from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_pod.node_agent.agent_group import NodeAgentGroup
from nrl_trainer.actors import placement
from nrl_trainer.preflight.run_inputs import RunInputs
from nrl_trainer.rollout.episodes.scheduler import EpisodeScheduler
from nrl_trainer.rollout.episodes.worker import EpisodeWorkerConfig
from nrl_trainer.rollout.episodes.worker_pool import EpisodeWorkerPool
from nrl_trainer.rollout.mixed import MixedSampler
from nrl_trainer.rollout.router import EngineRouter
from nrl_trainer.rollout.sampler import Sampler
from nrl_trainer.rollout.single_turn import SingleTurnSampler
from nrl_trainer.sandboxes import pods
from nrl_trainer.sandboxes.bubblewrap import BubblewrapPool
from nrl_trainer.sandboxes.protocol import SandboxPool


def start_sandboxes(job_config: TrainingJobConfig) -> SandboxPool | None:
    """Returns the run's pool, if it has one: on bubblewrap in a local run, and otherwise on its pods."""
    settings = job_config.spec.sandbox_pool
    if not settings:
        return None
    return BubblewrapPool(settings) if job_config.local else pods.start_pool(job_config)


def start_episode_workers(
    job_config: TrainingJobConfig, inputs: RunInputs, sandboxes: SandboxPool | None, node_agents: NodeAgentGroup
) -> EpisodeWorkerPool | None:
    """Starts the workers of a run with a workflow or an environment. They load while the models do."""
    spec = job_config.spec
    episode_pods = spec.workers.get("episodes")
    if not episode_pods:
        return None
    config = EpisodeWorkerConfig(
        spec,
        inputs.project,
        inputs.workdir,
        inputs.data.chat,
        inputs.model.max_length,
        sandboxes,
        job_config.pod_folder,
        num_workers=episode_pods.replicas * placement.processes_per_pod(episode_pods, local=job_config.local),
    )
    return EpisodeWorkerPool(config, node_agents, local=job_config.local)


def make_sampler(
    inputs: RunInputs,
    router: EngineRouter,
    episode_workers: EpisodeWorkerPool | None,
    set_message: Callable[[str], None],
) -> Sampler:
    """Returns the sampler for all of the run's data sets, once it can take requests."""
    spec = inputs.spec
    model = inputs.model
    single_turn = SingleTurnSampler(
        router, model.tokenizer, spec.data.reply_prefix, model.stop_tokens, shares_engines=bool(episode_workers)
    )
    if not episode_workers:
        return single_turn
    set_message("Loading the workflows into their pods")
    episode_workers.wait_until_ready()
    return MixedSampler(spec, single_turn, EpisodeScheduler(spec, router, episode_workers))
