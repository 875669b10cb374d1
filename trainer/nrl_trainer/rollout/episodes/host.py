"""Runs one worker's episodes.

    caller of `exchange` ── orders ──> the scheduling thread <── chat requests ── the workflows' threads
                         <── report ──           └── requests ──> engines

Only the scheduling thread touches the runners and the router. It goes on between the driver's calls, so episodes
take their turns while the trainer learns.
"""

import math
import threading
import time
from collections import deque
from contextlib import suppress

from ray.exceptions import RayError

from nrl_pod.debugger import hook
from nrl_trainer.debugging import CLOCK
from nrl_trainer.rollout.episodes.messages import WorkerOrders, WorkerReport
from nrl_trainer.rollout.episodes.runner import EpisodeRunner
from nrl_trainer.rollout.router import EngineRouter
from nrl_trainer.rollout.workflows.context import WorkflowContext

_IDLE_SECONDS = 0.05
_TICK_SECONDS = 0.005  # While engines owe completions.


class EpisodeHost:
    """The episodes of one worker, and the thread that serves them."""

    def __init__(self, context: WorkflowContext, router: EngineRouter | None, num_workers: int = 1) -> None:
        """Without a `router`, requests go to the driver. `num_workers` are all that call the same engines."""
        self.last_error: BaseException | None = None  # Of an episode that was left out.
        self._context = context
        self._router = router
        # Each call takes time from an engine's decoding, so all workers together make a fixed number of them.
        self._engine_poll_seconds = _TICK_SECONDS * num_workers
        self._engines_polled_at = -math.inf
        self._runners: dict[int, EpisodeRunner] = {}
        self._submissions: dict[int, int] = {}  # By the id of each episode that waits for an engine.
        self._orders: deque[WorkerOrders] = deque()
        self._report = WorkerReport()
        self._without_sandbox: frozenset[int] = frozenset()
        self._report_changed = threading.Condition()
        self._crash: BaseException | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="episodes", daemon=True)
        self._thread.start()

    def exchange(self, orders: WorkerOrders, seconds: float) -> WorkerReport:
        """Takes orders, and waits up to `seconds` for an episode to end or to need the driver."""
        if orders:
            self._orders.append(orders)
            self._context.wakeup.set()
        with self._report_changed:
            self._report_changed.wait_for(lambda: self._report.results or self._report.requests or self._crash, seconds)
            if self._crash:
                raise self._crash
            report = self._report
            report.without_sandbox = self._without_sandbox
            self._report = WorkerReport()
        return report

    def close(self) -> None:
        """Gives up all episodes."""
        self._is_closed = True
        self._context.wakeup.set()
        self._thread.join()
        for runner in self._runners.values():
            runner.abort()
        self._context.close()

    def _serve(self) -> None:
        try:
            while not self._is_closed:
                self._context.wakeup.clear()
                CLOCK.set_paused(hook.is_paused())
                while self._orders:
                    self._follow(self._orders.popleft())
                self._poll_episodes()
                if self._router and self._submissions:
                    self._generate(self._router)
                    time.sleep(_TICK_SECONDS)
                else:
                    self._context.wakeup.wait(_IDLE_SECONDS)
        except BaseException as error:  # noqa: BLE001 - the driver gets it from `exchange`
            with self._report_changed:
                self._crash = error
                self._report_changed.notify()

    def _follow(self, orders: WorkerOrders) -> None:
        if self._router and orders.engines is not None:
            self._router.set_engines(orders.engines)
        if self._router:
            for group, engine in orders.engine_of_group.items():
                self._router.pin_group(group, engine)
        for episode_id, completion in orders.completions.items():
            self._runners[episode_id].deliver(completion)
        for episode_id, task in orders.tasks.items():
            self._runners[episode_id] = EpisodeRunner(self._context, task)

    def _poll_episodes(self) -> None:
        """Passes on what the episodes have asked for or returned."""
        news = WorkerReport()
        without_sandbox = set()
        for episode_id, runner in list(self._runners.items()):
            if runner.request:
                continue
            runner.poll()
            if runner.result:
                del self._runners[episode_id]
                news.results[episode_id] = runner.result
                if not runner.result.episode:
                    self.last_error = runner.last_error
            elif runner.request and self._router:
                self._submissions[episode_id] = self._router.submit([[runner.request]])
            elif runner.request:
                news.requests[episode_id] = runner.request
            elif runner.is_timed:
                news.is_running_workflows = True
            else:
                without_sandbox.add(episode_id)
        with self._report_changed:
            self._without_sandbox = frozenset(without_sandbox)
            self._report.results |= news.results
            self._report.requests |= news.requests
            self._report.is_running_workflows |= news.is_running_workflows
            self._report_changed.notify()

    def _generate(self, router: EngineRouter) -> None:
        """Sends the engines the new requests, and delivers the completions that have come. It never waits."""
        awaited: set[int] = set()
        if time.monotonic() - self._engines_polled_at >= self._engine_poll_seconds:
            self._engines_polled_at = time.monotonic()
            awaited = set(self._submissions.values())
        with suppress(RayError):  # The driver finds each failure of an engine for itself, and decides what follows.
            router.poll(awaited, seconds=0)
        if router.failures:
            router.failures.clear()
            with self._report_changed:
                self._report.has_lost_engine = True
        for episode_id, submission in list(self._submissions.items()):
            if (completions := router.take(submission)) is not None:
                del self._submissions[episode_id]
                self._runners[episode_id].deliver(completions[0][0])
