from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError

_AT_ONCE = 64


def stacks(
    name: options.Run,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Print the Python stacks of the driver, of every rank and of every engine, while the run goes on."""
    from concurrent.futures import ThreadPoolExecutor

    from kubectl_nrl.cluster.live_pods import inside, live_pods, python

    kubectl = Kubectl(namespace, context, kubeconfig)
    run = kubectl.get_run(name)
    if run["spec"].get("entrypoint"):
        raise UserError(f"{name} runs spec.entrypoint, and only our trainer gives stacks; see kubectl nrl exec --help")
    pods = live_pods(kubectl, run)
    problems = []
    found = False
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        answers = [pool.submit(kubectl, *inside(pod, *python("nrl_pod.stacks"))) for pod in pods]
        for pod, answer in zip(pods, answers, strict=True):
            try:
                text = answer.result().decode(errors="replace")
            except KubectlError as error:
                problems.append(f"no stacks from the pod {pod.name}: {error}")
                continue
            terminal.say(text, end="")
            found = found or bool(text)
    if problems or not found:
        raise UserError(*problems or [f"no process of {name} runs in its pods just now; see kubectl nrl status {name}"])
