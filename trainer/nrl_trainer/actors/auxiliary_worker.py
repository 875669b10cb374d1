"""The actor that serves an auxiliary model, such as a judge."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from nrl_trainer import debugging, devices
from nrl_trainer.actors.download_relay import Download
from nrl_trainer.actors.engine_worker import EngineWorker
from nrl_trainer.actors.heartbeat import Address
from nrl_trainer.data.chat.completion_text import CompletionDecoder
from nrl_trainer.engines.protocol import EngineConfig
from nrl_trainer.node_checks import worker_checks
from nrl_trainer.rewards.auxiliary import AuxiliaryModelInfo, AuxiliarySettings, encode_messages
from nrl_trainer.rewards.auxiliary_client import AnyRequest, AuxiliaryResponse
from nrl_trainer.samples import Completion, Request

_REQUESTS_AT_ONCE = 64  # It sizes the cache on CPUs.


@debugging.with_post_mortem
class AuxiliaryModelWorker(EngineWorker):
    """An engine that takes and gives text, so that its callers need no tokenizer. A teacher takes token ids."""

    def serve(
        self,
        settings: AuxiliarySettings,
        info: AuxiliaryModelInfo,
        pod_folder: Path,
        relay: Address | None,
        gpu: bool,
        threads: int,
    ) -> None:
        """Loads the model. With a `relay` to report to, the pod downloads the weights for itself."""
        model = settings.model
        downloads = [Download(settings.source, info.commit, relay)] if relay else []
        self.prepare(f"The auxiliary model {model.name}", pod_folder, downloads)
        worker_checks.check_devices(gpu, model.tensor_parallel)
        config = EngineConfig(
            model_path=info.path,
            precision=devices.best_precision(gpu) if model.dtype == "auto" else model.dtype,
            gpu=gpu,
            sleeps=False,
            rollout=settings.rollout,
            max_length=info.max_length,
            stop_tokens=info.stop_tokens,
            requests_per_step=_REQUESTS_AT_ONCE,
            group_by_group=not gpu,
            load_options=settings.load_options,
            max_scored_top_k=settings.teacher_top_k,
            is_reward_model=settings.is_reward_model,
        )
        with settings.relabel_errors():
            self.start(config, [], threads)
            from nrl_trainer.models.pretrained import read_tokenizer

            self._chat = settings.chat(read_tokenizer(settings.source, info.path))
        self._pad_token = config.read_hf_config().pad_token_id if settings.is_reward_model else None
        self._decoder = CompletionDecoder(self._chat.tokenizer, info.stop_tokens)
        self._settings = settings
        self._max_prompt_tokens = info.max_prompt_tokens
        self._batch_ids = count()
        self._errors: dict[int, list[str | None]] = {}  # For each request of a batch, why the engine did not get it.
        self._finished: dict[int, list[Completion]] = {}

    def ask(self, requests: Sequence[AnyRequest]) -> int:
        """Begins to answer the requests, and returns the id for `answers`."""
        batch_id = next(self._batch_ids)
        encoded = [self._encode(request) for request in requests]
        self._errors[batch_id] = [outcome if isinstance(outcome, str) else None for outcome in encoded]
        self.engine_loop.submit({batch_id: [outcome for outcome in encoded if isinstance(outcome, Request)]})
        return batch_id

    def answers(self, batch_id: int) -> list[AuxiliaryResponse] | None:
        """Returns a batch's responses, or None until all are there. It never waits, since others call too."""
        self._finished |= self.engine_loop.take_finished(0)
        if batch_id not in self._finished:
            return None
        completions = iter(self._finished.pop(batch_id))
        errors = self._errors.pop(batch_id)
        return [AuxiliaryResponse(error=error) if error else self._decode(next(completions)) for error in errors]

    def _decode(self, completion: Completion) -> AuxiliaryResponse:
        if completion.scores or completion.reward is not None:
            return AuxiliaryResponse(scores=completion.scores, reward=completion.reward)
        return AuxiliaryResponse(self._decoder.text(completion.tokens), completion.truncated)

    def _encode(self, request: AnyRequest) -> Request | str:
        """Returns the engine's request, or an error message if the prompt cannot be sent."""
        limit = self._max_prompt_tokens
        field = f"{self._settings.field}.maxPromptTokens"
        if isinstance(request, Request):
            length_error = (
                f"it has {len(request.prompt)} tokens with its prompt, and {field} allows {limit}; raise that"
            )
            return request if len(request.prompt) <= limit else length_error
        name = self._settings.model.name
        if self._settings.is_reward_model and not request.asks_for_reward:
            return f"{name} is a reward model, which writes no text"
        if not all(isinstance(message["content"], str) for message in request.messages):
            return f"{name} reads only text, and a message has other parts"
        try:
            messages = [
                message | {"content": self._chat.truncate_if_huge(message["content"], limit)}
                for message in request.messages
            ]
            tokens = encode_messages(self._chat, messages, is_finished=request.asks_for_reward)
        except Exception as error:  # noqa: BLE001 - one bad request must not cost the engine
            return f"{name} cannot be asked this: {error}"
        while tokens and tokens[-1] == self._pad_token:  # In transformers, the token before them has the score.
            tokens.pop()
        if not 0 < len(tokens) <= limit:
            length = len(tokens) if messages == request.messages else f"at least {len(tokens)}"
            subject = "conversation" if request.asks_for_reward else "question"
            return f"the {subject} has {length} tokens, and may have 1 to {limit}; see {field}"
        return Request(tokens, request.seed, request.group)
