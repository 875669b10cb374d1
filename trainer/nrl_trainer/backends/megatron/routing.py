"""Connects Megatron's routers to router replay."""

from collections.abc import Callable
from typing import Any

from megatron.core import parallel_state
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from nrl_trainer.backends.router_replay import RouterReplay


def connect_routers(model: nn.Module, replay: RouterReplay) -> None:
    for router in model.modules():
        if isinstance(router, TopKRouter):
            # Megatron counts from 1, and takes the attention and the MLP of a layer for two.
            hook = _RouterHook(replay, layer=(router.layer_number - 1) // 2)
            router.router_replay = hook
            router.register_forward_pre_hook(hook.select_routes, with_kwargs=True)


class _RouterHook:
    """Takes the place of Megatron's own `RouterReplay`, whose queues would have to follow the pipeline's schedule."""

    def __init__(self, replay: RouterReplay, layer: int) -> None:
        self._replay = replay
        self._layer = layer

    def select_routes(self, _router: nn.Module, arguments: tuple[Tensor, ...], options: dict[str, Any]) -> None:
        """Takes the routes that came with the micro-batch. Several are under way at once, and may be computed again."""
        routes = options["packed_seq_params"].routes
        if routes is not None and len(arguments[0]) < len(routes):  # Sequence parallelism has split the tokens.
            routes = routes.split(len(arguments[0]))[parallel_state.get_tensor_model_parallel_rank()]
        self._replay.routes = routes

    def get_replay_topk(
        self,
        scores: Tensor,
        top_k: int,
        num_groups: int | None,
        top_groups: int | None,
        own_topk: Callable[..., tuple[Tensor, Tensor]],
    ) -> tuple[Tensor, Tensor]:
        """Megatron calls this in place of its `topk`."""
        own_scores, own_experts = own_topk(scores, top_k, num_groups=num_groups, group_topk=top_groups)
        experts = self._replay.choose(self._layer, own_experts)
        return (own_scores if experts is own_experts else scores.gather(1, experts)), experts
