"""What an episode's earlier responses held, for the requests of OpenAI's Responses API that refer to them."""

from itertools import takewhile

from nrl_api.schema.base import Json
from nrl_trainer.experience import Messages


class StoredResponses:
    """The conversation up to each response, and each item of their outputs, as messages that are not yet merged."""

    def __init__(self) -> None:
        self.conversations: dict[str, Messages] = {}
        self.items: dict[str, Json] = {}
        self._latest: Messages = []

    def add(self, response_id: str, inputs: Messages, outputs: dict[str, Json]) -> None:
        # Most clients send the whole history each time. Without sharing, memory would grow with the square of turns.
        pairs = zip(self._latest, inputs, strict=False)
        shared = [earlier for earlier, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        self._latest = [*shared, *inputs[len(shared) :], *outputs.values()]
        self.conversations[response_id] = self._latest
        self.items.update(outputs)
