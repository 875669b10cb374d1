"""Starts the processes that rewards need besides the driver."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.storage.code_folder import PROJECT, CodeFolder
from nrl_pod.node_agent.agent_group import NodeAgentGroup
from nrl_trainer.actors import placement
from nrl_trainer.actors.auxiliary_engines import AuxiliaryEngines
from nrl_trainer.actors.calls import gather
from nrl_trainer.actors.heartbeat import Address
from nrl_trainer.actors.placement import Slot
from nrl_trainer.actors.reward_pool import RewardPool, seats_of
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.rewards.auxiliary import AuxiliarySettings
from nrl_trainer.rewards.scorer import Scorer


def folders_to_ship(assignment: TrainingJobConfig, frozen: CodeSnapshot) -> tuple[Path, ...]:
    """All folders for the Crew to carry. Under `code.path`, every pod has the project already."""
    project = CodeFolder.in_pod_folder(assignment.door).path / PROJECT
    return (
        (*frozen.worker_folders, project)
        if assignment.spec.cluster.rewards and project.is_dir()
        else frozen.worker_folders
    )


def start(
    assignment: TrainingJobConfig,
    scorer: Scorer,
    crew: NodeAgentGroup,
    say: Callable[[str], None],
    relay: Address | None,
) -> None:
    """With a `relay` to report to, each pod downloads its own weights."""
    spec = assignment.spec
    models = dict[str, AuxiliaryEngines]()
    loading = list[Any]()
    if spec.auxiliary_models:
        say("Loading the auxiliary models")
        models, loading = _serve(assignment, scorer, crew, relay)
    scorer.serve_here(models)
    if spec.cluster.rewards:

        def load(actor: Any) -> Any:
            return actor.load.remote(spec, scorer.panel.folders, models, Path(assignment.door))

        say("Loading the rewards into their pods")
        pool = RewardPool(partial(seats_of, spec, local=assignment.local), load, crew)
        pool.muster()
        scorer.serve_elsewhere(pool.grade)
    gather(loading)


def _serve(
    assignment: TrainingJobConfig, scorer: Scorer, crew: NodeAgentGroup, relay: Address | None
) -> tuple[dict[str, AuxiliaryEngines], list[Any]]:
    """Returns what to wait for, too."""
    from nrl_trainer.actors.auxiliary_worker import AuxiliaryModelWorker

    spec = assignment.spec
    models = {}
    loading = []
    seats = _seats(assignment, crew)
    for auxiliary in AuxiliarySettings.all_of(spec):
        name = auxiliary.model.name
        width = auxiliary.model.tensor_parallel
        actors = [placement.seat(AuxiliaryModelWorker, replace(seat, gpus=seat.gpus and width)).actor for seat in seats]
        for actor, seat in zip(actors, seats, strict=True):
            threads = max(1, seat.threads * width // (seat.gpus or width))
            files = scorer.files[name]
            loading.append(actor.serve.remote(auxiliary, files, Path(assignment.door), relay, bool(seat.gpus), threads))
        models[name] = AuxiliaryEngines(actors)
    return models, loading


def _seats(assignment: TrainingJobConfig, crew: NodeAgentGroup) -> list[Slot]:
    """Each has room for an engine of every model. The deadline for starting bounds the wait."""
    cluster = assignment.spec.cluster
    models = assignment.spec.auxiliary_models or ()
    role = "auxiliary" if cluster.auxiliary else "trainer"
    width = sum(each.tensor_parallel for each in models)
    pods = cluster.workers[role]
    wanted = pods.ranks // (width if pods.gpus else 1) if cluster.auxiliary else 1
    while True:
        there = (seat for seat in placement.seats(role, pods, width) if not crew.is_leaving(seat.node))
        if len(seats := [seat for seat in there if crew.has_code(seat.node)]) >= wanted:
            return seats[:wanted]
        time.sleep(0.1)
