"""`kubectl nrl stacks` prints the stacks of a run's processes."""

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError

_MAX_PARALLEL_PODS = 64


def stacks(
    name: options.Run,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Print the Python stacks of the driver, of every rank and of every engine, while the run goes on."""
    from concurrent.futures import ThreadPoolExecutor

    from kubectl_nrl.cluster.live_pods import exec_arguments, live_pods, python_command

    kubectl = Kubectl(namespace, context, kubeconfig)
    run = kubectl.get_run(name)
    if run["spec"].get("entrypoint"):
        raise UserError(f"{name} runs spec.entrypoint, and only our trainer gives stacks; see kubectl nrl exec --help")
    pods = live_pods(kubectl, run)
    command = python_command("nrl_pod.stacks")
    problems = []
    has_stacks = False
    with ThreadPoolExecutor(_MAX_PARALLEL_PODS) as pool:
        futures = [pool.submit(kubectl, *exec_arguments(pod, *command)) for pod in pods]
        for pod, future in zip(pods, futures, strict=True):
            try:
                text = future.result().decode(errors="replace")
            except KubectlError as error:
                problems.append(f"no stacks from the pod {pod.name}: {error}")
                continue
            terminal.say(text, end="")
            has_stacks = has_stacks or bool(text)
    if problems:
        raise UserError(*problems)
    if not has_stacks:
        raise UserError(f"no process of {name} runs in its pods just now; see kubectl nrl status {name}")
