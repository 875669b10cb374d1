"""An auxiliary model's settings, in the forms that the code for the policy takes."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from nrl_api.causes import RetryableError
from nrl_api.errors import UserError
from nrl_api.spec.auxiliary_models import AuxiliaryModel
from nrl_api.spec.data import Data
from nrl_api.spec.rollout import Rollout
from nrl_api.spec.root import TrainingSpec
from nrl_api.spec.training import Model
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.experience import Messages

_POLICY_FIELD = re.compile(r"^spec\.(?:model|rollout|data)\.(\w+)")


@dataclass(frozen=True)
class AuxiliaryModelInfo:
    """What the checks have found."""

    path: str
    commit: str | None
    stop_tokens: list[int]
    max_prompt_tokens: int
    parameters: int = 0  # Unknown for a quantized model, or one of a kind that transformers cannot build.


@dataclass(frozen=True)
class AuxiliarySettings:
    field: str
    model: AuxiliaryModel

    @classmethod
    def all_of(cls, spec: TrainingSpec) -> list["AuxiliarySettings"]:
        return [cls(f"spec.auxiliaryModels[{at}]", each) for at, each in enumerate(spec.auxiliary_models or ())]

    @property
    def source(self) -> Model:
        return Model(name=self.model.model, revision=self.model.revision)

    @property
    def rollout(self) -> Rollout:
        """Unchecked, since a model that nothing learns from may be greedy or quantized."""
        names = ("engine", "max_new_tokens", "temperature", "tensor_parallel", "engine_args")
        return Rollout().model_copy(update={name: getattr(self.model, name) for name in names})

    def chat(self, tokenizer: Any) -> ChatRenderer:
        return ChatRenderer(Data.model_validate({"templateArgs": self.model.template_args}), tokenizer)

    @contextmanager
    def relabel_errors(self) -> Iterator[None]:
        """Has an error name this model's field in place of the policy's."""

        def ours(found: re.Match[str]) -> str:
            return f"{self.field}.{'model' if found[1] == 'name' else found[1]}"

        try:
            yield
        except RetryableError:
            raise
        except UserError as error:
            raise type(error)(*(_POLICY_FIELD.sub(ours, each) for each in error.problems)) from error.__cause__


def encode_messages(chat: ChatRenderer, messages: Messages) -> list[int]:
    """A special token that a message spells out stays text, or a reply could end its turn and write the verdict."""
    specials = [each.content for each in chat.tokenizer.added_tokens_decoder.values() if each.special]
    spelled = [each for each in specials if any(each in message["content"] for message in messages)]
    if not spelled:
        return chat.encode(chat.render(messages, generate=True))
    mark = hashlib.sha256(repr(messages).encode()).hexdigest()
    pattern = re.compile("|".join(map(re.escape, sorted(spelled, key=len, reverse=True))))
    marked = [
        each | {"content": pattern.sub(lambda found: f"{mark}{spelled.index(found[0])}{mark}", each["content"])}
        for each in messages
    ]
    tokens: list[int] = []
    for at, piece in enumerate(chat.render(marked, generate=True).split(mark)):
        text = spelled[int(piece)] if at % 2 else piece
        tokens += chat.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=bool(at % 2))
    return tokens
