"""All ranks as one policy, and all engines as one source of replies."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ray

from nrl_api.spec import Spec
from nrl_trainer import placement
from nrl_trainer.actors import Rank, Replica
from nrl_trainer.backends.packing import pack
from nrl_trainer.backends.protocol import BackendConfig, Update
from nrl_trainer.devices import Precision
from nrl_trainer.engines.protocol import EngineConfig
from nrl_trainer.pretrained import Pretrained
from nrl_trainer.samples import Reply, Request, Sample


def _gather(references: list[Any]) -> list[Any]:
    """Raises at the first failure. Waiting in order could hang on a rank that waits for the failed one."""
    pending = references
    while pending:
        done, pending = ray.wait(pending)
        ray.get(done)
    return list(ray.get(references))


def _call_all(actors: Sequence[Any], method: str, *arguments: object) -> list[Any]:
    return [actor.call.remote(method, *arguments) for actor in actors]


class Policy:
    def __init__(self, ranks: list[Any], config: BackendConfig) -> None:
        self._ranks = ranks
        self._budget = config.training.max_tokens_per_device
        self.precision = config.precision
        self.bucket_count: int = _gather(_call_all(ranks, "bucket_count"))[0]

    def learn(self, samples: Sequence[Sample]) -> Update:
        reply_tokens = sum(len(sample.reply.tokens) for sample in samples)
        # A sample without advantage adds only to the count. One always runs, so that the log-prob gap is measured.
        useful = [sample for sample in samples if sample.advantage] or samples[:1]
        shares = zip(self._ranks, pack(useful, len(self._ranks), self._budget), strict=True)
        update: Update = _gather([rank.call.remote("learn", packs, reply_tokens) for rank, packs in shares])[0]
        return update

    def buckets(self, checkpoint_names: bool) -> Iterator[Any]:
        """References to the buckets, made one at a time. Their bytes go straight to whoever reads them."""
        for index in range(self.bucket_count):
            first, *others = _call_all(self._ranks, "bucket", index, checkpoint_names)
            _gather(others)
            yield first

    def export(self, folder: Path) -> None:
        _gather(_call_all(self._ranks, "export", folder))

    def save(self, folder: Path) -> None:
        _gather(_call_all(self._ranks, "save", folder))

    def load(self, folder: Path) -> None:
        _gather(_call_all(self._ranks, "load", folder))


class Rollouts:
    def __init__(self, replicas: list[Any]) -> None:
        self._replicas = replicas
        self._version = 0
        self._checkpoint_names: bool = _gather(_call_all(replicas, "wants_checkpoint_names"))[0]

    def generate(self, groups: Sequence[Sequence[Request]]) -> list[list[Reply]]:
        """A group stays on one replica, which then reads its prompt once."""
        count = len(self._replicas)
        calls = [
            replica.call.remote("generate", [request for group in groups[index::count] for request in group])
            for index, replica in enumerate(self._replicas[: len(groups)])
        ]
        results = _gather(calls)
        if stale := {reply.weight_version for replies in results for reply in replies} - {self._version}:
            raise RuntimeError(f"an engine sampled with the weights of step {min(stale)}, not of step {self._version}")
        streams = [iter(replies) for replies in results]
        return [[next(streams[index % count]) for _ in group] for index, group in enumerate(groups)]

    def update(self, policy: Policy, version: int) -> None:
        loading: list[Any] = []
        for bucket in policy.buckets(self._checkpoint_names):
            _gather(loading)  # So at most two buckets exist: one being loaded, and one being made.
            loading = _call_all(self._replicas, "load_bucket", bucket)
        _gather(loading)
        _gather(_call_all(self._replicas, "finish_update", version))
        self._version = version


def start(spec: Spec, model: Pretrained) -> tuple[Policy, Rollouts]:
    rank_slots, engine_slots = placement.reserve(spec.cluster)
    ranks = [ray.remote(Rank).options(**slot.options).remote(slot.threads) for slot in rank_slots]
    replicas = [ray.remote(Replica).options(**slot.options).remote(slot.threads) for slot in engine_slots]

    precision: Precision
    if spec.model.dtype == "auto":
        best = _gather([rank.best_precision.remote(rank_slots[0].gpu) for rank in ranks])
        precision = "float32" if "float32" in best else "bfloat16"
    else:
        precision = spec.model.dtype
    backend = BackendConfig(model.path, precision, rank_slots[0].gpu, spec.training, spec.rollout.temperature)
    engine = EngineConfig(
        model_path=model.path,
        precision=precision,
        gpu=engine_slots[0].gpu,
        shares_device=not spec.cluster.rollout,
        rollout=spec.rollout,
        max_length=model.max_length,
        stop_tokens=model.stop_tokens,
        requests_per_step=spec.training.batch_size * spec.algorithm.group_size,
    )

    store = ranks[0].open_store.remote()
    starting = [rank.start.remote(backend, index, len(ranks), store) for index, rank in enumerate(ranks)]
    if engine.gpu and engine.shares_device:
        _gather(starting)  # vLLM sizes its cache by watching free memory, which must hold still meanwhile.
    _gather(starting + [replica.start.remote(engine) for replica in replicas])
    return Policy(ranks, backend), Rollouts(replicas)
