"""Starts the ranks and the engines."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nrl_api.assignment import TrainingAssignment
from nrl_api.formats import in_bytes
from nrl_api.run_directory import RunDirectory
from nrl_api.spec import TrainingSpec
from nrl_pod.crew import Crew
from nrl_trainer import placement
from nrl_trainer.actors import Rank, Replica
from nrl_trainer.backends.protocol import BackendConfig
from nrl_trainer.calls import gather
from nrl_trainer.devices import Precision
from nrl_trainer.engines.protocol import EngineConfig
from nrl_trainer.fleet import Fleet
from nrl_trainer.generators import Generators
from nrl_trainer.placement import Placed
from nrl_trainer.policy import Policy
from nrl_trainer.pretrained import Pretrained
from nrl_trainer.rollouts import Rollouts
from nrl_trainer.sync import WeightSync, takes_turns

log = logging.getLogger(__name__)
_IMPORTANCE_CAP = 2.0


def place_ranks(spec: TrainingSpec) -> list[Placed]:
    return placement.place(Rank, "trainer", spec.cluster.trainer, gpus_each=1)


def start(
    assignment: TrainingAssignment, model: Pretrained, placed: list[Placed], crew: Crew, say: Callable[[str], None]
) -> tuple[Policy, Generators]:
    """Leaves shared devices with the trainer."""
    spec, ranks = assignment.spec, [each.actor for each in placed]
    width, apart = spec.rollout.tensor_parallel, spec.cluster.rollout
    own_copy = spec.model if spec.storage and spec.storage.uri and not assignment.local else None

    def prepare(actor: Any, title: str) -> Any:
        return actor.prepare.remote(title, Path(assignment.door), own_copy, model.commit)

    def load(each: Placed) -> Any:
        return each.actor.start.remote(engine, each.gpus, each.threads, prepare(each.actor, "An engine"))

    beside = [] if apart else placement.beside(Replica, placed, gpus_each=width)
    preparing = [prepare(rank, f"Rank {number}") for number, rank in enumerate(ranks)]
    precision = _precision(spec, ranks)
    backend, engine = backend_config(spec, model, precision), engine_config(spec, model, precision)
    fleet = Fleet(apart, width, Replica, load, crew) if apart else None
    if fleet:
        fleet.tend()
    starting = [*map(load, beside), *(each.actor.engine.remote("sleep") for each in beside if engine.takes_turns)]
    if engine.takes_turns and engine.gpu:
        gather(starting)  # vLLM sizes its cache by the memory that it finds free.
    gather(preparing)
    joining = join(placed)
    loading = [rank.start.remote(backend, in_bytes(spec.rollout.weight_sync.bucket_size)) for rank in ranks]
    shares = gather([*loading, *joining, *starting])[: len(ranks)]
    if fleet:
        fleet.muster()

    rollouts = fleet.rollouts if fleet else Rollouts([each.actor for each in beside])
    if (count := len(rollouts.replicas)) > spec.training.batch_size:
        log.warning("A step's %d prompts leave some of the %d engines idle", spec.training.batch_size, count)
    weights = WeightSync(spec, ranks, RunDirectory(assignment.run_directory).sync)
    return Policy(backend, ranks, shares), Generators(rollouts, weights, fleet, say, engine.gpu)


def join(ranks: list[Placed]) -> list[Any]:
    store = ranks[0].actor.open_store.remote()
    return [
        each.actor.join.remote(store, rank, len(ranks), bool(each.gpus), each.threads)
        for rank, each in enumerate(ranks)
    ]


def backend_config(spec: TrainingSpec, model: Pretrained, precision: Precision) -> BackendConfig:
    return BackendConfig(
        model_path=model.path,
        precision=precision,
        gpu=bool(spec.cluster.trainer.gpus),
        training=spec.training,
        temperature=spec.rollout.temperature,
        importance_cap=spec.algorithm.importance_cap or (_IMPORTANCE_CAP if spec.rollout.max_staleness else None),
    )


def engine_config(spec: TrainingSpec, model: Pretrained, precision: Precision) -> EngineConfig:
    apart = spec.cluster.rollout
    return EngineConfig(
        model_path=model.path,
        precision=precision,
        gpu=bool((apart or spec.cluster.trainer).gpus),
        takes_turns=takes_turns(spec),
        rollout=spec.rollout,
        max_length=model.max_length,
        stop_tokens=model.stop_tokens,
        requests_per_step=spec.training.batch_size * spec.algorithm.group_size,
        # Only where engines come and go, and the numbers can be exact at all.
        group_by_group=bool(apart and not apart.gpus and not spec.rollout.max_staleness),
    )


def _precision(spec: TrainingSpec, ranks: list[Any]) -> Precision:
    if spec.model.dtype != "auto":
        return spec.model.dtype
    best = gather(rank.best_precision.remote(bool(spec.cluster.trainer.gpus)) for rank in ranks)
    return "float32" if "float32" in best else "bfloat16"
