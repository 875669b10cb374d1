"""Router replay: the trainer sends each token to the experts that the engine chose for it.

Rounding makes the two choose differently where scores are close. The token's log-prob then jumps, and so does the
importance ratio, which is a known way for the RL of a mixture of experts to collapse.
"""

import torch
from torch import Tensor

NO_EXPERT = -1  # In the routes of a token that no engine has read, such as padding or a demonstration.


class RouterReplay:
    """Replaces the choices of a model's routers, and counts how often they differ from the engine's."""

    def __init__(self) -> None:
        # [token, layer, choice], for this rank's tokens of the micro-batch that is being computed.
        self.routes: Tensor | None = None
        self._counts: Tensor | None = None

    def choose(self, layer: int, own_experts: Tensor) -> Tensor:
        """Returns the experts to use, as [token, choice], given those that the layer's router would take."""
        if self.routes is None:
            return own_experts
        engine_experts = self.routes[:, layer].long()
        is_known = engine_experts[:, 0] != NO_EXPERT
        differs = (engine_experts.sort().values != own_experts.sort().values).any(1)
        counts = torch.stack([(differs & is_known).sum(), is_known.sum()])
        self._counts = counts if self._counts is None else self._counts + counts
        # Where they agree, the router's own order stands, and with it every bit of the result.
        return torch.where((differs & is_known)[:, None], engine_experts, own_experts)

    def take_counts(self) -> Tensor | None:
        """Returns how many choices since the last call differed, and how many were replayed. None if none was.

        A choice is one token's in one layer. Recomputation counts both twice, which leaves their ratio as it is.
        """
        counts = self._counts
        self._counts = None
        return counts
