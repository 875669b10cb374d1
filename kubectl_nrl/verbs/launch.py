import math
from dataclasses import replace
from functools import cache, partial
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
    keep: Annotated[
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
    from kubectl_nrl.launch import resume_from as origin
    from kubectl_nrl.manifest.loading import load_all, warn_of_fields_without_effect

    kubectl = Kubectl(namespace, context, kubeconfig)
    if local and not output:
        raise UserError("--local needs --output DIR, the run directory")
    if local and (kubectl != Kubectl() or keep or replacing):
        raise UserError("--local uses no cluster; leave out -n, --context, --kubeconfig, --keep-cluster and --replace")
    if not local and output and output not in list(OutputFormat):
        raise UserError("--output takes json, yaml or name; a run directory needs --local")
    if new_code and not local:
        raise UserError("--new-code needs --local; on a cluster, use --replace with --from")
    changes: Object = {"debug": True} if debug else {}
    if keep:
        changes["keepClusterSeconds"] = math.ceil(options.seconds_in(keep, "--keep-cluster") or 0)
    # The source's path is looked up with the manifest's namespace, so until then another one makes it valid.
    all_settings = [*(settings or ()), *(["resumeFrom.path=/source"] if source else ())]
    manifests = [_changed(manifest, changes) for manifest in load_all(file, all_settings, name)]
    if not local:
        manifests = _with_profiles(_for(kubectl, manifests[0]), manifests)
    source_run = None
    if source:
        spec = manifests[0].run.spec
        kubectl = _for(kubectl, manifests[0])
        replaced = [manifest.run.metadata.name for manifest in manifests if replacing]
        path = origin.on_this_machine(source) if local else origin.on_cluster(kubectl, source, spec.storage, replaced)
        resume_from = {"path": path}
        # The manifest's `state` was for the run that this one first began from, and would now take it back to step 1.
        if origin.name_in(source) in replaced and not any("resumeFrom" in setting for setting in settings or ()):
            resume_from["state"] = "full"
        manifests = [_changed(manifest, {"resumeFrom": resume_from}) for manifest in manifests]
        source_run = None if local else kubectl.get_run(origin.name_in(source))
    if local and output:
        from kubectl_nrl.local import launch as here

        here.launch(manifests, Path(output), new_code=new_code)
    else:
        warn_of_fields_without_effect(manifests)  # A local run shows its own log, which has them.
        _on_cluster(kubectl, manifests, OutputFormat(output) if output else None, follow, replacing, source_run)


def _changed(manifest: "Manifest", changes: Object) -> "Manifest":
    from nrl_api.rlrun import model_for
    from nrl_api.schema.validation import validate
    from nrl_operator.manifests.merge import merge

    document = merge(manifest.run.as_written(), {"spec": changes})
    return replace(manifest, run=validate(model_for(document), document)) if changes else manifest


def _with_profiles(kubectl: Kubectl, manifests: list["Manifest"]) -> list["Manifest"]:
    """Writes into each run what the plugin itself must know of its profile. The rest is the operator's to add."""
    from kubectl_nrl.cluster import profiles

    read = cache(partial(profiles.from_cluster, kubectl))
    filled = []
    namespace = cache(kubectl.current_namespace)
    for manifest in manifests:
        spec = manifest.run.spec
        changes = {}
        lacks_key = spec.cluster.topology and not spec.cluster.topology.key
        try:
            profile = read(spec.profile) if spec.profile or not spec.storage or lacks_key else None
        except UserError as error:
            if spec.profile:
                raise
            raise UserError(f"{spec.cluster_errors()[0]}; and the default profile cannot be read: {error}") from None
        if profile:
            if profile.storage and not spec.storage:
                if profile.storage.uri:
                    profile = profile.in_namespace(manifest.run.metadata.namespace or namespace())
                changes["storage"] = profile.document()["storage"]
            if profile.topology_key and lacks_key:
                changes["cluster"] = {"topology": {"key": profile.topology_key}}
        filled.append(_changed(manifest, changes))
    return filled


def _for(kubectl: Kubectl, manifest: "Manifest") -> Kubectl:
    return replace(kubectl, namespace=kubectl.namespace or manifest.run.metadata.namespace)


def _on_cluster(
    kubectl: Kubectl,
    manifests: list["Manifest"],
    form: OutputFormat | None,
    following: bool,
    replacing: bool,
    source_run: Object | None,
) -> None:
    from kubectl_nrl.launch import resume_from as origin
    from kubectl_nrl.launch.follow import follow
    from kubectl_nrl.launch.submit import submit
    from nrl_api.status import Phase

    created = []
    failures: list[str] = []
    for run in submit(_for(kubectl, manifests[0]), manifests, replacing=replacing):
        created.append(run)
        if not form:
            terminal.say(f"{resources.reference(run)} created")
        if source_run:
            terminal.note(origin.describe_changes(source_run, run))
    if form:
        resources.show(
            created[0] if len(created) == 1 else {"apiVersion": "v1", "kind": "List", "items": created}, form
        )
    for run in created if following else ():
        if len(created) > 1:
            terminal.say(f"==> {run['metadata']['name']}")
        try:
            follow(replace(kubectl, namespace=run["metadata"]["namespace"]), run, Phase.SUCCEEDED)
        except UserError as error:
            failures += error.problems
    if failures:
        raise UserError(*failures)
