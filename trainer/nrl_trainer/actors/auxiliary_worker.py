"""The process that serves an auxiliary model."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from nrl_trainer import debugging, devices
from nrl_trainer.actors.download_relay import Download
from nrl_trainer.actors.heartbeat import Address
from nrl_trainer.actors.workers import EngineWorker
from nrl_trainer.engines.protocol import EngineConfig
from nrl_trainer.node_checks import worker_checks
from nrl_trainer.rewards.auxiliary import AuxiliaryModelInfo, AuxiliarySettings, encode_messages
from nrl_trainer.rewards.auxiliary_client import AuxiliaryRequest, AuxiliaryResponse
from nrl_trainer.samples import Request

_REQUESTS_AT_ONCE = 64  # Sizes the cache on CPUs.


@debugging.with_post_mortem
class AuxiliaryModelWorker(EngineWorker):
    """It takes and gives text, so that those who ask need no tokenizer."""

    def serve(
        self,
        auxiliary: AuxiliarySettings,
        files: AuxiliaryModelInfo,
        door: Path,
        relay: Address | None,
        gpu: bool,
        threads: int,
    ) -> None:
        """With a `relay` to report to, the pod downloads the weights for itself."""
        model = auxiliary.model
        downloads = [Download(auxiliary.source, files.commit, relay)] if relay else []
        self.prepare(f"The auxiliary model {model.name}", door, downloads)
        worker_checks.check_devices(gpu, model.tensor_parallel)
        config = EngineConfig(
            model_path=files.path,
            precision=devices.best_precision(gpu) if model.dtype == "auto" else model.dtype,
            gpu=gpu,
            colocated=False,
            rollout=auxiliary.rollout,
            max_length=files.max_prompt_tokens + model.max_new_tokens,
            stop_tokens=files.stop_tokens,
            requests_per_step=_REQUESTS_AT_ONCE,
            group_by_group=not gpu,
        )
        with auxiliary.relabel_errors():
            self.start(config, [], threads)
            from nrl_trainer.models.pretrained import read_tokenizer

            self._chat = auxiliary.chat(read_tokenizer(auxiliary.source, files.path))
        self._auxiliary = auxiliary
        self._longest = files.max_prompt_tokens
        self._tickets = count()
        self._refusals: dict[int, list[str | None]] = {}

    def ask(self, questions: Sequence[AuxiliaryRequest]) -> int:
        ticket = next(self._tickets)
        requests = [self._request(each) for each in questions]
        self._refusals[ticket] = [each if isinstance(each, str) else None for each in requests]
        return self.submit(ticket, [each for each in requests if isinstance(each, Request)])

    def answers(self, ticket: int) -> list[AuxiliaryResponse] | None:
        """Never waits, since others ask too."""
        if isinstance(replies := self.collect(ticket, 0), int):
            return None
        decode = self._chat.tokenizer.decode
        given = (AuxiliaryResponse(decode(each.tokens, skip_special_tokens=True), each.truncated) for each in replies)
        return [AuxiliaryResponse(error=refusal) if refusal else next(given) for refusal in self._refusals.pop(ticket)]

    def _request(self, question: AuxiliaryRequest) -> Request | str:
        """Or else why there is none."""
        try:
            contents = [self._chat.truncate_if_huge(message["content"], self._longest) for message in question.messages]
            messages = [
                message | {"content": content} for message, content in zip(question.messages, contents, strict=True)
            ]
            tokens = encode_messages(self._chat, messages)
        except Exception as error:  # noqa: BLE001 - one question must not cost the engine
            return f"{self._auxiliary.model.name} cannot be asked this: {error}"
        if not 0 < len(tokens) <= self._longest:
            field = f"{self._auxiliary.field}.maxPromptTokens"
            count = len(tokens) if messages == question.messages else f"at least {len(tokens)}"
            return f"the question has {count} tokens, and may have 1 to {self._longest}; see {field}"
        return Request(tokens, question.seed, question.group)
