"""Starts the ranks and the engines."""

import logging
from pathlib import Path
from typing import Any

from nrl_api.formats import in_bytes
from nrl_api.spec import Spec
from nrl_trainer import placement
from nrl_trainer.actors import Rank, Replica
from nrl_trainer.backends.protocol import BackendConfig
from nrl_trainer.calls import gather
from nrl_trainer.devices import Precision
from nrl_trainer.engines.protocol import EngineConfig
from nrl_trainer.placement import Placed
from nrl_trainer.policy import Policy
from nrl_trainer.pretrained import Pretrained
from nrl_trainer.rollouts import Rollouts
from nrl_trainer.sync import WeightSync, takes_turns

log = logging.getLogger(__name__)
_IMPORTANCE_CAP = 2.0


def start(spec: Spec, model: Pretrained, sync_folder: Path) -> tuple[Policy, Rollouts, WeightSync]:
    """Leaves shared devices with the trainer."""
    cluster, width = spec.cluster, spec.rollout.tensor_parallel
    placed = placement.place(Rank, "trainer", cluster.trainer, gpus_each=1)
    if cluster.rollout:
        engines = placement.place(Replica, "rollout", cluster.rollout, gpus_each=width)
    else:
        engines = placement.beside(Replica, placed, gpus_each=width)
    if len(engines) > spec.training.batch_size:
        log.warning("A step's %d prompts leave some of the %d engines idle", spec.training.batch_size, len(engines))
    ranks, replicas = [each.actor for each in placed], [each.actor for each in engines]

    precision = _precision(spec, ranks)
    backend, engine = backend_config(spec, model, precision), engine_config(spec, model, precision)
    starting = start_engines(engines, engine)
    if engine.takes_turns and engine.gpu:
        gather(starting)  # vLLM sizes its cache by the memory that it finds free.
    joining = join(placed)
    loading = [rank.start.remote(backend, in_bytes(spec.rollout.weight_sync.bucket_size)) for rank in ranks]
    shares = gather([*loading, *joining, *starting])[: len(ranks)]
    return Policy(backend, ranks, shares), Rollouts(replicas), WeightSync(spec, ranks, replicas, sync_folder)


def start_engines(engines: list[Placed], config: EngineConfig) -> list[Any]:
    starting = [each.actor.start.remote(config, each.gpus, each.threads) for each in engines]
    return starting + [each.actor.engine.remote("sleep") for each in engines if config.takes_turns]


def join(ranks: list[Placed]) -> list[Any]:
    store = ranks[0].actor.open_store.remote()
    return [
        each.actor.join.remote(store, rank, len(ranks), bool(each.gpus), each.threads)
        for rank, each in enumerate(ranks)
    ]


def backend_config(spec: Spec, model: Pretrained, precision: Precision) -> BackendConfig:
    return BackendConfig(
        model_path=model.path,
        precision=precision,
        gpu=bool(spec.cluster.trainer.gpus),
        training=spec.training,
        temperature=spec.rollout.temperature,
        importance_cap=spec.algorithm.importance_cap or (_IMPORTANCE_CAP if spec.rollout.max_staleness else None),
    )


def engine_config(spec: Spec, model: Pretrained, precision: Precision) -> EngineConfig:
    return EngineConfig(
        model_path=model.path,
        precision=precision,
        gpu=bool((spec.cluster.rollout or spec.cluster.trainer).gpus),
        takes_turns=takes_turns(spec),
        rollout=spec.rollout,
        max_length=model.max_length,
        stop_tokens=model.stop_tokens,
        requests_per_step=spec.training.batch_size * spec.algorithm.group_size,
    )


def _precision(spec: Spec, ranks: list[Any]) -> Precision:
    if spec.model.dtype != "auto":
        return spec.model.dtype
    best = gather(rank.best_precision.remote(bool(spec.cluster.trainer.gpus)) for rank in ranks)
    return "float32" if "float32" in best else "bfloat16"
