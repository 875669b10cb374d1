"""The Ray actor that runs episodes in an episode pod."""

import os
from dataclasses import dataclass
from pathlib import Path

from nrl_api.spec.training_spec import TrainingSpec
from nrl_pod.debugger import hook
from nrl_trainer import debugging, failures
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.rollout.episodes.host import EpisodeHost
from nrl_trainer.rollout.episodes.messages import WorkerOrders, WorkerReport
from nrl_trainer.rollout.router import EngineRouter
from nrl_trainer.rollout.workflow_loading import load_workflows
from nrl_trainer.rollout.workflows.context import WorkflowContext
from nrl_trainer.sandboxes.protocol import SandboxPool


@dataclass(frozen=True)
class EpisodeWorkerConfig:
    """All that a worker needs to run a run's episodes."""

    spec: TrainingSpec
    project: Path  # The folder that workflows are imported from.
    workdir: Path  # The one that they run in.
    chat: ChatRenderer
    max_length: int  # The most tokens in a conversation.
    sandboxes: SandboxPool | None
    pod_folder: Path
    num_workers: int


@debugging.with_post_mortem
class EpisodeWorker:
    """One process of an episode pod."""

    def load(self, config: EpisodeWorkerConfig) -> None:
        debugging.register_process(config.pod_folder, "An episode worker")
        spec = config.spec
        workflow_fns = load_workflows(spec, config.project, config.workdir)
        os.chdir(config.workdir)
        context = WorkflowContext(workflow_fns, spec, config.chat, config.max_length, config.sandboxes)
        router = None if spec.episodes_run_in_lockstep else EngineRouter([], replaceable=True)
        self._host = EpisodeHost(context, router, config.num_workers)

    def exchange(self, orders: WorkerOrders, seconds: float) -> WorkerReport:
        return self._host.exchange(orders, seconds)

    def post_mortem(self) -> None:
        """In a debugged run, pauses in the traceback of the last episode that was left out."""
        error = self._host.last_error
        if error and (traced := failures.error_to_trace(error)):
            hook.post_mortem(traced)

    def close(self) -> None:
        self._host.close()
