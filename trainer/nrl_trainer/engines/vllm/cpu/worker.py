"""The worker extension for a CPU. vLLM imports it by name in each worker, which installs the CPU kernels there."""

from typing import Any

from nrl_trainer.engines.vllm import weight_transfer
from nrl_trainer.engines.vllm.cpu import patches
from nrl_trainer.engines.vllm.cpu.routes import RouteRecorder

patches.install()


class WorkerExtension(weight_transfer.WorkerExtension):
    """Adds what vLLM's model runner for a CPU lacks."""

    model_runner: Any

    def record_routes(self) -> None:
        self._route_recorder = RouteRecorder(self.model_runner)

    def take_routes(self, request_id: str) -> Any:
        return self._route_recorder.take(request_id)
