"""The processes that Ray starts. Each holds one backend rank or one engine, and imports only what that needs."""

import os
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from nrl_trainer import devices
from nrl_trainer.backends.protocol import Backend, BackendConfig
from nrl_trainer.engines.protocol import Engine, EngineConfig
from nrl_trainer.placement import use_threads

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)


class _Host:
    _hosted: Backend | Engine

    def __init__(self, threads: int) -> None:
        self._threads = threads
        use_threads(threads)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._hosted, method)(*arguments)


class Rank(_Host):
    def best_precision(self, gpu: bool) -> devices.Precision:
        return devices.best_precision(gpu)

    def open_store(self) -> tuple[str, int]:
        """On the first rank: where all ranks meet. Port 0 lets the system choose one that is free."""
        host = ray.util.get_node_ip_address()
        self._store = TCPStore(host, 0, is_master=True, wait_for_workers=False, timeout=_COLLECTIVE_TIMEOUT)
        return host, self._store.port

    def start(self, config: BackendConfig, rank: int, ranks: int, store: tuple[str, int]) -> None:
        from nrl_trainer.backends.fsdp import FsdpBackend

        if store[0].startswith("127."):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
        if config.gpu:
            torch.cuda.set_device(devices.device(gpu=True))
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if config.gpu else "gloo",
            store=TCPStore(*store, timeout=_COLLECTIVE_TIMEOUT),
            rank=rank,
            world_size=ranks,
            timeout=_COLLECTIVE_TIMEOUT,
        )
        self._hosted = FsdpBackend(config)


class Replica(_Host):
    def start(self, config: EngineConfig) -> None:
        if config.rollout.engine == "vllm":
            from nrl_trainer.engines.vllm_engine import VllmEngine

            self._hosted = VllmEngine(config)
        else:
            from nrl_trainer.engines.transformers_engine import TransformersEngine

            self._hosted = TransformersEngine(config)
        use_threads(self._threads)  # vLLM sets its own count as it starts.
