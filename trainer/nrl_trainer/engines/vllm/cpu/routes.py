"""Records which experts each request's tokens go to. vLLM does that itself only in its model runner for GPUs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt


class RouteRecorder:
    """Follows a worker's model runner. It sees only computed tokens, so requests must not read the prefix cache."""

    def __init__(self, runner: Any) -> None:
        from vllm.model_executor.layers.fused_moe import routed_experts_capturer

        self._runner = runner
        self._capturer = routed_experts_capturer.RoutedExpertsCapturer(runner.max_num_tokens, runner.vllm_config)
        self._routes: dict[str, list[npt.NDArray[Any]]] = {}  # For each request, [layer, choice] of each token.
        routed_experts_capturer.bind_routed_experts_capturer(runner.get_model(), self._capturer)
        runner.execute_model = partial(self._execute_and_record, runner.execute_model)

    def take(self, request_id: str) -> npt.NDArray[Any]:
        """Returns a finished request's routes, as [token, layer, choice], and forgets them."""
        return np.stack(self._routes.pop(request_id))

    def _execute_and_record(self, execute_model: Callable[..., Any], scheduled: Any, *arguments: Any) -> Any:
        result = execute_model(scheduled, *arguments)
        if not scheduled.total_num_scheduled_tokens:
            return result
        rows = self._capturer.snapshot_routing_data(scheduled.total_num_scheduled_tokens).numpy()
        batch = self._runner.input_batch
        start = 0
        for index, internal_id in enumerate(batch.req_ids):
            end = start + scheduled.num_scheduled_tokens[internal_id]
            request_id = internal_id.rpartition("-")[0]  # vLLM appends a random part to our id.
            # A request that was preempted computes its tokens again.
            self._routes.setdefault(request_id, [])[batch.num_computed_tokens_cpu[index] :] = rows[start:end]
            start = end
        return result
