"""Formats a run for `kubectl nrl status`: a summary, and then a titled section for each thing that it has."""

import shlex
from collections.abc import Iterator
from datetime import UTC, datetime

from kubectl_nrl.output import results, terminal
from nrl_api.names import DIRECTORY_KIND
from nrl_api.schema.base import Json
from nrl_api.status import MAX_EVALUATIONS, Progress, Status


def describe(run: Json) -> str:
    """Returns the text that `kubectl nrl status` prints."""
    status = Status.model_validate(run.get("status", {}))
    progress = None if run["spec"].get("mode") == "evaluate" else status.progress
    summary = [*_identity_rows(run, status), *_progress_rows(progress), *_resource_rows(run["spec"], status)]
    summary += [("Warning:", message) for message in results.warnings(status).values()]
    blocks = [terminal.table(summary)]
    for title, text in _sections(run["metadata"]["name"], status, progress):
        if text:
            blocks.append(f"{title}\n{terminal.indented(text)}")
    return "\n\n".join(blocks)


def _identity_rows(run: Json, status: Status) -> Iterator[tuple[str, object]]:
    metadata = run["metadata"]
    spec = run["spec"]
    is_directory = run.get("kind") == DIRECTORY_KIND
    yield "Run:", metadata["name"] if is_directory else f"{metadata['namespace']}/{metadata['name']}"
    if "project" in spec:
        yield "Project:", spec["project"]
    if "model" in spec:
        yield "Model:", _model_text(spec["model"])
    elif "entrypoint" in spec:
        yield "Command:", shlex.join(spec["entrypoint"])
    if spec.get("mode", "train") != "train":
        yield "Mode:", spec["mode"]
    yield "Phase:", status.phase
    if is_directory:
        yield "Message:", "This is read from the run directory alone"
    else:
        yield "Message:", status.message or "The operator has not seen this run yet; is it running?"
        yield "Age:", terminal.age(metadata["creationTimestamp"])
    if best := status.best_evaluation:
        yield "Best:", f"{best.metric} {best.value:g}, at step {best.step}"
    yield "Directory:", status.run_directory
    if status.profile:
        yield "Profile:", status.profile.name
    if status.queue:
        yield "Queue:", status.queue
    if status.commit:
        yield "Commit:", status.commit


def _model_text(model: Json) -> str:
    if from_run := model.get("fromRun"):
        return f"the checkpoint {from_run.get('checkpoint', 'latest')} of {from_run['name']}"
    return str(model["name"])


def _progress_rows(progress: Progress | None) -> Iterator[tuple[str, object]]:
    if not progress:
        return
    total = f" of {progress.total_steps}" if progress.total_steps else ""
    time_left = f", about {terminal.duration(progress.seconds_left)} left" if progress.seconds_left else ""
    yield "Step:", f"{progress.step}{total}{time_left}"
    if speed := results.speed(progress):
        yield "Speed:", speed
    if idle := progress.idle:
        shares = f"trainer {idle.trainer:.0%}" + ("" if idle.rollout is None else f", rollout {idle.rollout:.0%}")
        yield "Idle:", f"{shares}. {idle.advice}" if idle.advice else shares


def _resource_rows(spec: Json, status: Status) -> Iterator[tuple[str, object]]:
    usage = status.usage
    if usage and usage.held_seconds:
        text = f"{usage.gpu_hours:.2f} GPU-hours in {terminal.duration(usage.held_seconds)}"
        if usage.goodput is not None and spec.get("mode") != "evaluate":
            text += f", goodput {usage.goodput:.0%}"
        yield "Usage:", text
    if status.retries:
        limits = spec.get("retries", {})
        yield "Retries:", ", ".join(f"{count} of {limits.get(budget)} {budget}" for budget, count in status.retries)
    if scaling := status.rollout_scaling:
        yield "Rollout pods:", f"{status.rollout_pods or 0} ready. {scaling.reason}"
    if status.attempts and status.attempts[-1].alternative is not None:
        yield "Hardware:", f"cluster.trainer.alternatives[{status.attempts[-1].alternative}]"
    if adjusted := {adjustment.field: adjustment.value for adjustment in status.memory_adjustments}:
        settings = ", ".join(f"{field}={value}" for field, value in adjusted.items())
        yield "Adjusted:", f"{settings}, since a GPU ran out of memory"
    if status.avoided_nodes:
        yield "Avoiding:", ", ".join(status.avoided_nodes)
    if kept := status.kept_cluster:
        time_left = terminal.duration((kept.until - datetime.now(UTC)).total_seconds())
        purpose = "the next run of this name" if kept.released else "kubectl nrl launch --replace"
        yield "Pods:", f"kept for {time_left}, for {purpose}"


def _sections(name: str, status: Status, progress: Progress | None) -> Iterator[tuple[str, str]]:
    """Yields each section's title and text. The text is empty if the run has nothing of that kind."""
    yield "Problems", "\n".join(f"- {' '.join(problem.split())}" for problem in status.problems)
    if diagnosis := status.diagnosis:
        yield "Diagnosis", terminal.table([["Cause:", diagnosis.cause], ["Remedy:", diagnosis.remedy]])
    if status.paused:
        yield "Paused", f"{_pauses_table(status)}\nAttach with: kubectl nrl debug {name}"
    if progress and progress.curve:
        metric = progress.curve_of or "reward"
        yield f"{metric.capitalize()}, up to step {progress.step}", terminal.chart(progress.curve)
    yield "Reward parts", terminal.table(list(results.reward_parts(progress).items()))
    is_abridged = len(status.evaluations) == MAX_EVALUATIONS
    evaluations_title = "Evaluations, the first and the latest" if is_abridged else "Evaluations"
    yield evaluations_title, results.evaluation_table(status.evaluations)
    if progress:
        phases = results.phase_seconds(progress)
        yield f"Time, from the step before to step {progress.step}", results.time_table(phases)
        shown_above = (results.REWARD_PART_PREFIX, *(f"{phase}Seconds" for phase in phases))
        other_metrics = [(key, value) for key, value in progress.metrics.items() if not key.startswith(shown_above)]
        yield "Metrics", terminal.table(other_metrics)
    yield "Checkpoints", _checkpoints_table(status)
    yield "Attempts", _attempts_table(status)
    last_failed = next((attempt for attempt in reversed(status.attempts) if attempt.last_lines), None)
    if last_failed:
        yield f"The exception of attempt {last_failed.number}", "\n".join(last_failed.last_lines or ())
    if status.logs:
        yield "Log", "\n".join(status.logs.tail)


def _pauses_table(status: Status) -> str:
    rows = [
        [pause.who, pause.where, pause.exception or "breakpoint", "attached" if pause.attached else ""]
        for pause in status.paused
    ]
    return terminal.table(rows)


def _checkpoints_table(status: Status) -> str:
    rows = []
    for checkpoint in status.checkpoints:
        mark = " (best)" if checkpoint.best else ""
        rows.append([f"step {checkpoint.step}{mark}", checkpoint.path])
    return terminal.table(rows)


def _attempts_table(status: Status) -> str:
    rows = []
    for attempt in status.attempts:
        ended_at = attempt.ended_at or datetime.now(UTC)
        duration = terminal.duration((ended_at - attempt.started_at).total_seconds())
        rows.append([attempt.number, attempt.outcome or "Open", attempt.cause, duration, attempt.message])
    return terminal.table(rows)
