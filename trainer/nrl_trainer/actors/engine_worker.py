"""The actor that holds one inference engine. It imports only the engine that the run uses."""

import os
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nrl_trainer import debugging
from nrl_trainer.node_checks import worker_checks
from nrl_trainer.samples import Completion, Request

with worker_checks.importing():
    from nrl_trainer import devices
    from nrl_trainer.actors.tracing import Trace
    from nrl_trainer.actors.worker import Worker
    from nrl_trainer.data.chat.completion_text import CompletionDecoder
    from nrl_trainer.engines.engine_loop import EngineLoop
    from nrl_trainer.engines.protocol import Engine, EngineConfig, WakeTarget
    from nrl_trainer.weights.broadcast import Rendezvous
    from nrl_trainer.weights.receiver import BucketSource


@dataclass(frozen=True)
class EngineReport:
    """What an engine returns from `exchange`."""

    finished_batches: dict[int, list[Completion]]
    num_completions: int  # All that it has ever finished, which shows progress within a batch.
    busy_seconds: float = 0.0  # All the time in which it has had a request.


@debugging.with_post_mortem
class EngineWorker(Worker):
    """One replica of the engine. It takes one call at a time, and generates between calls too."""

    engine_loop: EngineLoop
    _error: Exception | None = None
    _single_turn_decoder: CompletionDecoder | None = None

    def __init__(self) -> None:
        self._batches_to_decode: set[tuple[str, int]] = set()  # By their clients and ids.

    def start(
        self,
        config: EngineConfig,
        gpus: Sequence[str],
        threads: int,
        pickled_decoder: bytes | None = None,
        _prepared: None = None,
    ) -> None:
        """Loads the pretrained model. `_prepared` is the result of `prepare`, so that this fails if that has."""
        if gpus:  # Ray has given a colocated engine's GPUs to the train workers.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if not config.gpu:
            devices.keep_freed_memory()
        tensor_parallel = config.rollout.tensor_parallel
        worker_checks.check_devices(config.gpu, tensor_parallel)
        # An engine imports its library itself, once it has set the variables that vLLM reads at that moment.
        with worker_checks.importing():
            self.engine_loop = EngineLoop(lambda: _make_engine(config, max(1, threads // tensor_parallel)))
        if pickled_decoder:
            self._single_turn_decoder = pickle.loads(pickled_decoder)

    # Generating

    def exchange(self, new_batches: Mapping[int, Sequence[Request]], seconds: float, client: str) -> EngineReport:
        """Takes a client's new batches, waits up to `seconds` for one to end, and returns all of its that have.

        After an error it raises that for every client, so that the driver learns of what an episode worker has met.
        """
        if self._error:
            raise self._error
        try:
            self.engine_loop.submit(new_batches, client)
            finished_batches = self.engine_loop.take_finished(seconds, client)
        except Exception as error:
            self._error = error
            raise
        for batch_id, requests in new_batches.items():
            if any(request.wants_text for request in requests):
                self._batches_to_decode.add((client, batch_id))
        decoded = {batch_id: self._with_texts(client, batch_id, batch) for batch_id, batch in finished_batches.items()}
        return EngineReport(decoded, self.engine_loop.num_completions, self.engine_loop.busy_seconds)

    def _with_texts(self, client: str, batch_id: int, completions: list[Completion]) -> list[Completion]:
        """Decodes a finished batch if that was asked for. The driver would have to decode those of all engines."""
        is_wanted = (client, batch_id) in self._batches_to_decode
        self._batches_to_decode.discard((client, batch_id))
        decoder = self._single_turn_decoder
        if not (is_wanted and decoder):
            return completions
        return [replace(completion, text=decoder.text(completion.tokens)) for completion in completions]

    def halt(self) -> None:
        self.engine_loop.pause()

    def begin_trace(self) -> None:
        self._trace = self.engine_loop.call(Trace)

    def end_trace(self, file: Path) -> None:
        self.engine_loop.call(self._trace.write, file)

    # Receiving weights and offloading; see `Engine`

    def connect_broadcast(self, rendezvous: Rendezvous, first_member: int) -> None:
        self.engine_loop.call(self.engine_loop.engine.connect, rendezvous, first_member)

    def start_update(self) -> None:
        self.engine_loop.start_update()

    def update_weights(self, sources: Sequence[BucketSource]) -> None:
        self.engine_loop.call(self.engine_loop.engine.update_weights, sources)

    def checksums(self) -> list[int]:
        return self.engine_loop.call(self.engine_loop.engine.checksums)

    def finish_update(self, version: int) -> None:
        self.engine_loop.finish_update(version)

    def sleep(self) -> None:
        self.engine_loop.drain()  # An engine cannot decode while it sleeps.
        self.engine_loop.call(self.engine_loop.engine.sleep)

    def wake(self, target: WakeTarget) -> None:
        self.engine_loop.call(self.engine_loop.engine.wake, target)


def _make_engine(config: EngineConfig, threads: int) -> Engine:
    engine: Engine
    devices.use_threads(threads)
    if config.rollout.engine == "vllm":
        from nrl_trainer.engines.vllm.engine import VllmEngine

        engine = VllmEngine(config)
    else:
        from nrl_trainer.engines.transformers_engine import TransformersEngine

        engine = TransformersEngine(config)
    devices.use_threads(threads)  # vLLM sets its own count as it starts.
    return engine
