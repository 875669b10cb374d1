"""`kubectl nrl status` describes a run."""

import re
from pathlib import Path

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.output import resources, terminal


def status(
    name: options.RunOrDirectory,
    output: options.Output = None,
    claim: options.Claim = None,
    secret: options.Secret = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Show a run's progress, curve, evaluations, problems, checkpoints, attempts and last log lines."""
    run = _get_run(Kubectl(namespace, context, kubeconfig), name, claim, secret)
    if output:
        resources.show(run, output)
    else:
        from kubectl_nrl.output.run_status import describe

        terminal.say(describe(run))


def _get_run(kubectl: Kubectl, name: str, claim: str | None, secret: str | None) -> Object:
    may_be_directory = re.search(r"/|-[0-9a-f]{8}$", name) or Path(name).exists() or claim or secret
    if not may_be_directory:  # Then the storage's modules, which are slow to import, are not needed.
        return kubectl.get_run(name)
    from kubectl_nrl.storage.results import find_run

    return find_run(kubectl, name, claim=claim, secret=secret, with_metrics=True)
