"""`kubectl nrl status` describes a run."""

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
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
        from kubectl_nrl.output.run_status import describe

        terminal.say(describe(run))
