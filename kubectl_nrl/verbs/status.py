import shlex
from collections.abc import Sequence
from datetime import UTC, datetime

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.output import resources, terminal


def status(
    name: options.Run,
    output: options.Output = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Show a run's progress, curve, evaluations, problems, checkpoints, attempts and last log lines."""
    run = Kubectl(namespace, context, kubeconfig).get_run(name)
    if output:
        resources.show(run, output)
    else:
        terminal.say(describe(run))


def describe(run: Object) -> str:
    from kubectl_nrl.output import results
    from nrl_api.status import MAX_EVALUATIONS, WARNING_TYPES, Status

    state = Status.model_validate(run.get("status", {}))
    now = datetime.now(UTC)
    name = run["metadata"]["name"]
    spec = run["spec"]
    summary: list[Sequence[object]] = [
        ["Run:", f"{run['metadata']['namespace']}/{name}"],
        ["Model:", spec["model"]["name"]] if "model" in spec else ["Command:", shlex.join(spec["entrypoint"])],
        ["Phase:", state.phase],
        ["Message:", state.message or "The operator has not seen this run yet; is it running?"],
        ["Age:", terminal.age(run["metadata"]["creationTimestamp"])],
        ["Directory:", state.run_directory],
    ]
    if (mode := spec.get("mode", "train")) != "train":
        summary.insert(2, ["Mode:", mode])
    if "project" in spec:
        summary.insert(1, ["Project:", spec["project"]])
    if state.profile:
        summary.append(["Profile:", state.profile.name])
    if state.queue:
        summary.append(["Queue:", state.queue])
    if state.commit:
        summary.append(["Commit:", state.commit])
    if progress := None if mode == "evaluate" else state.progress:
        left = f", about {terminal.duration(progress.seconds_left)} left" if progress.seconds_left else ""
        total = f" of {progress.total_steps}" if progress.total_steps else ""
        summary.append(["Step:", f"{progress.step}{total}{left}"])
        if speed := results.speed(progress):
            summary.append(["Speed:", speed])
    if (usage := state.usage) and usage.held_seconds:
        held = f"{usage.gpu_hours:.2f} GPU-hours in {terminal.duration(usage.held_seconds)}"
        summary.append(
            ["Usage:", held if usage.goodput is None or mode == "evaluate" else f"{held}, goodput {usage.goodput:.0%}"]
        )
    if used := state.retries:
        allowed = spec.get("retries", {})
        summary.append(["Retries:", ", ".join(f"{count} of {allowed.get(kind)} {kind}" for kind, count in used)])
    if state.avoided_nodes:
        summary.append(["Avoiding:", ", ".join(state.avoided_nodes)])
    if kept := state.kept_cluster:
        purpose = "the next run of this name" if kept.released else "kubectl nrl launch --replace"
        summary.append(["Pods:", f"kept for {terminal.duration((kept.until - now).total_seconds())}, for {purpose}"])
    for condition in state.conditions:
        if condition.type in WARNING_TYPES and condition.status == "True":
            summary.append(["Warning:", condition.message])

    attempts = [
        [
            a.number,
            a.outcome or "Open",
            a.cause,
            terminal.duration(((a.ended_at or now) - a.started_at).total_seconds()),
            a.message,
        ]
        for a in state.attempts
    ]
    diagnosis = [["Cause:", state.diagnosis.cause], ["Remedy:", state.diagnosis.remedy]] if state.diagnosis else []
    paused = [[p.who, p.where, p.exception or "breakpoint", "attached" if p.attached else ""] for p in state.paused]
    curve = progress.curve if progress else []
    subject = (progress and progress.curve_of) or "reward"
    phases = results.phases(progress)
    shown_apart = ("reward/", *(f"{phase}Seconds" for phase in phases))
    metrics = [each for each in progress.metrics.items() if not each[0].startswith(shown_apart)] if progress else []
    some = ", the first and the latest" if len(state.evaluations) == MAX_EVALUATIONS else ""
    failed = next((a for a in reversed(state.attempts) if a.last_lines), None)
    sections = {
        "Problems": "\n".join(f"- {' '.join(problem.split())}" for problem in state.problems),
        "Diagnosis": terminal.table(diagnosis),
        "Paused": f"{terminal.table(paused)}\nAttach with: kubectl nrl debug {name}" if paused else "",
        f"{subject.capitalize()}, up to step {progress and progress.step}": terminal.chart(curve) if curve else "",
        "Reward parts": terminal.table(list(results.reward_parts(progress).items())),
        f"Evaluations{some}": results.evaluation_table(state.evaluations),
        f"Time, from the step before to step {progress and progress.step}": results.time_table(phases),
        "Metrics": terminal.table(metrics),
        "Checkpoints": terminal.table(
            [[f"step {c.step}{' (best)' if c.best else ''}", c.path] for c in state.checkpoints]
        ),
        "Attempts": terminal.table(attempts),
        f"The exception of attempt {failed and failed.number}": "\n".join(failed.last_lines or () if failed else ()),
        "Log": "\n".join(state.logs.tail if state.logs else ()),
    }
    titled = (f"{title}\n{terminal.indented(text)}" for title, text in sections.items() if text)
    return "\n\n".join([terminal.table(summary), *titled])
