"""`kubectl nrl launch` starts a run or a sweep."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.output import resources, terminal
from kubectl_nrl.output.resources import OutputFormat
from nrl_api.errors import UserError

if TYPE_CHECKING:
    from kubectl_nrl.manifest.loading import Manifest


def launch(
    file: options.File,
    settings: options.Settings = None,
    name: options.Name = None,
    follow: Annotated[bool, typer.Option("--follow", help="Show progress, and exit with the run's outcome.")] = False,
    source: Annotated[
        str | None, typer.Option("--from", metavar="RUN[@STEP]", help="Begin with a checkpoint of another run.")
    ] = None,
    debug: Annotated[bool, typer.Option("--debug", help="Pause at breakpoint() and at uncaught exceptions.")] = False,
    keep_cluster: Annotated[
        str | None,
        typer.Option("--keep-cluster", metavar="[TIME]", help="Keep the pods after the run ends; for 30m if not said."),
    ] = None,
    replacing: Annotated[
        bool, typer.Option("--replace", help="Take the place, and the pods, of the run of this name.")
    ] = False,
    local: Annotated[bool, typer.Option("--local", help="Train on this machine, with no cluster.")] = False,
    new_code: Annotated[bool, typer.Option("--new-code", help="With --local, resume with the edited code.")] = False,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            help="With --local, the run directory; the same command again resumes it. Else json, yaml or name.",
        ),
    ] = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Start a run or a sweep, on the cluster or on this machine."""
    from kubectl_nrl.launch import resume_from
    from kubectl_nrl.launch.preparation import patch_spec, prepare
    from kubectl_nrl.manifest.loading import load_all, warn_of_fields_without_effect

    kubectl = Kubectl(namespace, context, kubeconfig)
    if local and not output:
        raise UserError("--local needs --output DIR, the run directory")
    if local and (kubectl != Kubectl() or keep_cluster or replacing):
        raise UserError("--local uses no cluster; leave out -n, --context, --kubeconfig, --keep-cluster and --replace")
    if not local and output and output not in list(OutputFormat):
        raise UserError("--output takes json, yaml or name; a run directory needs --local")
    if new_code and not local:
        raise UserError("--new-code needs --local; on a cluster, use kubectl nrl resume RUN --new-code")

    flag_changes: Object = {"debug": True} if debug else {}
    if keep_cluster:
        flag_changes["keepClusterSeconds"] = math.ceil(options.parse_duration(keep_cluster, "--keep-cluster") or 0)
    settings = settings or []
    # The source's path is looked up in the manifest's namespace, so until then a placeholder makes the spec valid.
    placeholder = ["resumeFrom.path=/source"] if source else []
    manifests = [patch_spec(manifest, flag_changes) for manifest in load_all(file, settings + placeholder, name)]

    if local and output:
        from kubectl_nrl.local.launch import launch as launch_locally

        if source:
            changes = {"resumeFrom": {"path": resume_from.on_this_machine(source)}}
            manifests = [patch_spec(manifest, changes) for manifest in manifests]
        launch_locally(manifests, Path(output), new_code=new_code)
        return

    kubectl, manifests = prepare(kubectl, manifests)
    source_run = None
    if source:
        source_run = resume_from.find_source(kubectl, source, manifests[0].run.spec.storage)
        manifests = _resume_from_run(source_run, manifests, source, settings, replacing)
    warn_of_fields_without_effect(manifests)  # A local run shows its own log, which has these warnings.
    runs = _create_runs(kubectl, manifests, OutputFormat(output) if output else None, replacing, source_run)
    if follow:
        _follow_all(kubectl, runs)


def _resume_from_run(
    source_run: Object, manifests: list["Manifest"], source: str, settings: list[str], replacing: bool
) -> list["Manifest"]:
    """Points each run's `spec.resumeFrom` at the checkpoint that `--from` names."""
    from kubectl_nrl.launch import resume_from
    from kubectl_nrl.launch.preparation import patch_spec

    replaced_names = [manifest.run.metadata.name for manifest in manifests] if replacing else []
    fields = {"path": resume_from.on_cluster(source_run, source, manifests[0].run.spec.storage, replaced_names)}
    # The manifest's `state` was for the run that this one first began from, and would now take it back to step 1.
    continues_itself = resume_from.run_name(source) in replaced_names
    if continues_itself and not any("resumeFrom" in setting for setting in settings):
        fields["state"] = "full"
    return [patch_spec(manifest, {"resumeFrom": fields}) for manifest in manifests]


def _create_runs(
    kubectl: Kubectl,
    manifests: list["Manifest"],
    output_format: OutputFormat | None,
    replacing: bool,
    source_run: Object | None,
) -> list[Object]:
    """Creates the runs and prints them, each with how it differs from the run that `--from` names."""
    from kubectl_nrl.launch.resume_from import describe_changes
    from kubectl_nrl.launch.submit import submit

    runs = []
    for run in submit(kubectl, manifests, replacing=replacing):
        runs.append(run)
        if not output_format:
            terminal.say(f"{resources.reference(run)} created")
        if source_run:
            terminal.note(describe_changes(source_run, run))
    if output_format:
        resources.show(resources.one_or_list(runs), output_format)
    return runs


def _follow_all(kubectl: Kubectl, runs: list[Object]) -> None:
    """Follows one run after another, and reports all failures at the end."""
    from kubectl_nrl.launch.follow import follow
    from nrl_api.status import Phase

    failures: list[str] = []
    for run in runs:
        if len(runs) > 1:
            terminal.say(f"==> {run['metadata']['name']}")
        try:
            follow(replace(kubectl, namespace=run["metadata"]["namespace"]), run, Phase.SUCCEEDED)
        except UserError as error:
            failures += error.problems
    if failures:
        raise UserError(*failures)
