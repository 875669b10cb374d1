"""An auxiliary model's settings, in the forms that the code for loading and serving the policy takes."""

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
from nrl_api.spec.training import Model
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.data.chat.turns import render_with_loss_spans
from nrl_trainer.experience import Messages
from nrl_trainer.models.model_config import LoadOptions
from nrl_trainer.models.remote_code import ONLY_THE_POLICY, RemoteCodeNeededError

_POLICY_FIELD = re.compile(r"^spec\.(?:model|rollout|data)\.(\w+)")
# vLLM reserves no memory for the logits of a prompt's tokens, which a teacher needs, so it must read few at a time.
_TEACHER_ENGINE_ARGS = {"max_num_batched_tokens": 2048}


@dataclass(frozen=True)
class AuxiliaryModelInfo:
    """What the preflight has read from an auxiliary model's files."""

    path: str
    commit: str | None
    stop_tokens: list[int]
    max_prompt_tokens: int
    max_length: int  # Of a prompt with its completion.
    parameters: int = 0  # Unknown for a quantized model, or one of a kind that transformers cannot build.


@dataclass(frozen=True)
class AuxiliarySettings:
    """One entry of `spec.auxiliaryModels`, with the path of its field for error messages."""

    field: str
    model: AuxiliaryModel
    is_teacher: bool = False
    teacher_top_k: int = 0
    is_reward_model: bool = False

    @classmethod
    def all_of(cls, spec: TrainingSpec) -> list["AuxiliarySettings"]:
        all_settings = []
        for index, model in enumerate(spec.auxiliary_models or ()):
            is_teacher = model.name in spec.teachers
            top_k = (spec.algorithm.teacher_top_k or 0) if is_teacher else 0
            is_reward_model = model.name in spec.reward_models
            all_settings.append(cls(f"spec.auxiliaryModels[{index}]", model, is_teacher, top_k, is_reward_model))
        return all_settings

    @property
    def source(self) -> Model:
        """Where the model comes from, in the form of `spec.model`."""
        return Model(name=self.model.model, revision=self.model.revision)

    @property
    def load_options(self) -> LoadOptions:
        """It takes no weight updates, so an engine may serve it quantized."""
        return LoadOptions(keeps_quantization=True)

    @property
    def rollout(self) -> Rollout:
        """The engine's settings, in the form of `spec.rollout`.

        They are not validated as such, since a model that nothing learns from may be greedy or quantized.
        """
        names = ("engine", "max_new_tokens", "temperature", "tensor_parallel", "engine_args")
        settings = {name: getattr(self.model, name) for name in names}
        if self.is_teacher and self.model.engine == "vllm":
            settings["engine_args"] = _TEACHER_ENGINE_ARGS | (self.model.engine_args or {})
        return Rollout().model_copy(update=settings)

    def chat(self, tokenizer: Any) -> ChatRenderer:
        """Returns the tokenizer's chat template with this model's `templateArgs`."""
        return ChatRenderer(Data.model_validate({"templateArgs": self.model.template_args}), tokenizer)

    @contextmanager
    def relabel_errors(self) -> Iterator[None]:
        """Makes an error in the block name this model's field in place of the policy's."""

        def auxiliary_field(policy_field: re.Match[str]) -> str:
            name = "model" if policy_field[1] == "name" else policy_field[1]
            return f"{self.field}.{name}"

        try:
            yield
        except RetryableError:
            raise
        except RemoteCodeNeededError:
            raise UserError(f"{self.field}.model: {self.model.model} {ONLY_THE_POLICY}") from None
        except UserError as error:
            problems = [_POLICY_FIELD.sub(auxiliary_field, problem) for problem in error.problems]
            raise type(error)(*problems) from error.__cause__


def encode_messages(chat: ChatRenderer, messages: Messages, *, is_finished: bool = False) -> list[int]:
    """Returns the prompt's tokens. A special token that a message spells out is encoded as plain text.

    Otherwise a completion that is shown to a judge could end its turn and write the verdict itself.
    A conversation that `is_finished` gets no generation prompt, and is rendered as it would be for training.
    """

    def render(conversation: Messages) -> str:
        if not is_finished:
            return chat.render(conversation, generate=True)
        assistant_turns = [turn for turn, message in enumerate(conversation) if message["role"] == "assistant"]
        text, _ = render_with_loss_spans(chat, conversation, None, assistant_turns[-1:])
        return text

    special_tokens = [token.content for token in chat.tokenizer.added_tokens_decoder.values() if token.special]
    spelled_out = [token for token in special_tokens if any(token in message["content"] for message in messages)]
    if not spelled_out:
        return chat.encode(render(messages))

    # Each is replaced by its index between two separators, so that it can be found again in the rendered prompt.
    separator = hashlib.sha256(repr(messages).encode()).hexdigest()
    pattern = re.compile("|".join(map(re.escape, sorted(spelled_out, key=len, reverse=True))))

    def placeholder(match: re.Match[str]) -> str:
        return f"{separator}{spelled_out.index(match[0])}{separator}"

    escaped = [message | {"content": pattern.sub(placeholder, message["content"])} for message in messages]
    tokens: list[int] = []
    for index, segment in enumerate(render(escaped).split(separator)):
        is_placeholder = index % 2 == 1
        text = spelled_out[int(segment)] if is_placeholder else segment
        tokens += chat.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=is_placeholder)
    return tokens
