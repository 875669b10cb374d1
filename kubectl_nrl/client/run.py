"""One run, and all that can be done with it."""

import json
import os
import re
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Literal

from kubectl_nrl.client.table import Table
from kubectl_nrl.cluster.kubectl import RECONNECT_SECONDS, Kubectl, Object, observed_phase
from kubectl_nrl.launch import control, evaluating, resuming, serving
from kubectl_nrl.launch.follow import has_reached
from kubectl_nrl.launch.run_changes import RunChanges
from kubectl_nrl.launch.serving import Server
from kubectl_nrl.manifest.overrides import Override, override_of
from kubectl_nrl.storage import checkpoints, downloads, results, rollouts
from kubectl_nrl.storage.client import StorageClient, run_directory
from nrl_api.errors import UserError, suggestion
from nrl_api.names import RESOURCE
from nrl_api.spec.from_run import CHECKPOINT_SELECTOR
from nrl_api.status import Phase, Status
from nrl_operator.transfer.rollout_search import Order

Settings = Mapping[str, object]  # Values by the paths of their fields, such as `training.steps`. None removes a field.
CheckpointChoice = int | Literal["best", "latest"]


class Run:
    """A handle on a run, or on a run directory. It keeps no state, so each call asks anew."""

    def __init__(self, kubectl: Kubectl, name: str, project: Path | None = None) -> None:
        self.name = name
        self._kubectl = kubectl
        self._project = project  # The folder that it was launched from, if that is known.

    def __repr__(self) -> str:
        return f"Run({self.name!r})"

    def status(self) -> Status:
        """Returns the phase, the progress, the checkpoints and all else that the RLRun's status has."""
        return Status.model_validate(results.find_run(self._kubectl, self.name, with_metrics=True).get("status", {}))

    def wait(self, timeout: float | None = None) -> Status:
        """Returns the status once the run has succeeded, or its sweep has stopped it.

        Raises `RunEndedError` if it fails or is stopped otherwise, and `TimeoutError` after `timeout` seconds.
        """
        return self._wait_for(self._kubectl.get_run(self.name), Phase.SUCCEEDED, timeout)

    def stop(self, *, wait: bool = True) -> None:
        """Has the run save a checkpoint and free its pods."""
        stopping = control.request_stop(self._kubectl, self._kubectl.get_run(self.name))
        if stopping and wait:
            self._wait_for(stopping, Phase.SUSPENDED, None)

    def resume(
        self,
        set: Settings | None = None,
        *,
        new_code: bool = False,
        project: str | os.PathLike[str] | None = None,
        step: int | None = None,
        delete_later_steps: bool = False,
    ) -> list[str]:
        """Lets the run go on in its own directory, and returns a line for each change.

        With `step` it goes back to that checkpoint, if `delete_later_steps` allows what that takes.
        """

        def confirm(question: str) -> bool:
            if not delete_later_steps:
                raise UserError(f"{question.removesuffix(' Go back?')} To allow that, pass delete_later_steps=True")
            return True

        changes = RunChanges(overrides_of(set), new_code, self._folder(project), step, confirm)
        return resuming.resume(self._kubectl, self.name, changes).changes

    def delete(self) -> None:
        """Deletes the RLRun. Its run directory stays."""
        self._kubectl("delete", RESOURCE, self._kubectl.get_run(self.name)["metadata"]["name"])

    def metrics(self) -> Table:
        """Returns a row for each finished step."""
        return self._rows("metrics")

    def evaluations(self) -> Table:
        """Returns a row for each evaluated step."""
        return self._rows("evaluations")

    def rollouts(
        self,
        order: Order = "newest",
        *,
        search: str | None = None,
        row: int | None = None,
        source: str | None = None,
        evaluation: bool = False,
        step: int | None = None,
        limit: int = 1000,
    ) -> Table:
        """Returns the stored completions that `kubectl nrl samples` finds with the same filters.

        For more than one response holds, use `download(part="rollouts")`.
        """
        with self._results() as (storage, run):
            query = rollouts.query_for(
                run["spec"],
                order=order,
                search=search,
                row=row,
                source=source,
                evaluation=evaluation,
                step=step,
                limit=limit,
            )
            if not run.get("status", {}).get("runDirectory"):
                return Table([])
            found = storage.query(run, run_directory(run), query)
        if found.has_more and len(found.rows) < limit:
            warnings.warn(f"only the first {len(found.rows)} rows fit into a response", stacklevel=2)
        return Table(rollouts.rows_to_show(query, found))

    def checkpoints(self) -> Table:
        """Returns a row for each checkpoint, newest first."""
        with self._results() as (storage, run):
            return Table([asdict(entry) for entry in checkpoints.list_entries(storage, run)])

    def download(
        self,
        to: str | os.PathLike[str] | None = None,
        *,
        checkpoint: CheckpointChoice | None = None,
        part: str = "model",
    ) -> Path:
        """Downloads the final model, a checkpoint as a model, or another `part` such as `logs`. Returns its path."""
        if part not in downloads.PARTS:
            raise UserError(f"part: there is no {part}; {suggestion(part, downloads.PARTS)}")
        if checkpoint is not None and part != "model":
            raise UserError("give a checkpoint or a part, not both")
        selector = None if checkpoint is None else _selector(checkpoint)
        with self._results() as (storage, run):
            return downloads.download(storage, run, part, selector, Path(to) if to else None)

    def evaluate(
        self,
        set: Settings | None = None,
        *,
        checkpoint: CheckpointChoice | Literal["all"] = "all",
        name: str | None = None,
        new_code: bool = False,
        project: str | os.PathLike[str] | None = None,
    ) -> "Run":
        """Launches a run that measures this one's checkpoints, and returns it at once."""
        selector = evaluating.ALL if checkpoint == "all" else _selector(checkpoint)
        changes = RunChanges(overrides_of(set), new_code, self._folder(project))
        created = evaluating.evaluate(self._kubectl, self._on_cluster("evaluate"), selector, changes, name)
        return Run(self._kubectl, created["metadata"]["name"], changes.project)

    @contextmanager
    def serve(
        self,
        set: Settings | None = None,
        *,
        checkpoint: CheckpointChoice = "best",
        port: int = 0,
        vllm_arguments: Sequence[str] = (),
    ) -> Iterator[Server]:
        """Serves a checkpoint with vLLM's OpenAI API for the length of the context, which begins once it answers."""
        run = self._on_cluster("serve")
        server_run = serving.start_server(
            self._kubectl, run, _selector(checkpoint), overrides_of(set), vllm_arguments=vllm_arguments
        )
        with serving.connected(self._kubectl, server_run, port) as server:
            yield server

    def _folder(self, project: str | os.PathLike[str] | None) -> Path | None:
        return Path(project) if project else self._project

    def _results(self) -> AbstractContextManager[tuple[StorageClient, Object]]:
        return results.open_results(self._kubectl, self.name, retry_seconds=RECONNECT_SECONDS)

    def _rows(self, part: str) -> Table:
        with self._results() as (storage, run):
            if not run.get("status", {}).get("runDirectory"):
                return Table([])
            data = storage.contents(run, f"{run_directory(run)}/{downloads.PARTS[part]}")
        complete_lines = data.split(b"\n")[:-1]  # The run may be in the middle of the last.
        try:
            return Table([json.loads(line) for line in complete_lines])
        except ValueError:
            raise UserError(f"{downloads.PARTS[part]} of {self.name} has a line that is no JSON; mend it") from None

    def _on_cluster(self, verb: str) -> Object:
        run = results.find_run(self._kubectl, self.name)
        if results.is_on_this_machine(run):
            raise UserError(f"{self.name} is on this machine; use kubectl nrl {verb} for it")
        return run

    def _wait_for(self, run: Object, goal: Phase, timeout: float | None) -> Status:
        started = time.monotonic()
        for current in self._kubectl.watch(run):
            status = Status.model_validate(current.get("status", {}))
            if observed_phase(current) and has_reached(self.name, status, goal):
                return status
            if timeout is not None and time.monotonic() - started > timeout:
                break
        raise TimeoutError(f"{self.name} is {status.phase or 'not begun'} after {timeout:g} s: {status.message}")


def overrides_of(settings: Settings | None) -> list[Override]:
    return [override_of(path, value) for path, value in (settings or {}).items()]


def _selector(checkpoint: CheckpointChoice) -> str:
    if not re.fullmatch(CHECKPOINT_SELECTOR, str(checkpoint)):
        raise UserError(f"checkpoint: must be a step, latest or best; got {checkpoint!r}")
    return str(checkpoint)
