"""`kubectl nrl dashboard` forwards Ray's dashboard."""

from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.output import terminal


def dashboard(
    name: options.Run,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port here. 0 takes a free one.")] = 0,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Forward Ray's dashboard to this machine, and print a link that logs in."""
    from kubectl_nrl.cluster.dashboard_login import login_link
    from kubectl_nrl.cluster.live_pods import exec_arguments, live_pods
    from kubectl_nrl.cluster.port_forward import LOOPBACK, forward_port
    from nrl_operator.manifests.containers import DASHBOARD_PORT

    kubectl = Kubectl(namespace, context, kubeconfig)
    head = live_pods(kubectl, kubectl.get_run(name), "head")[0]
    print_token = exec_arguments(head, "sh", "-c", 'printf %s "$RAY_AUTH_TOKEN"')
    token = kubectl(*print_token).decode(errors="replace")
    with forward_port(kubectl, head.name, DASHBOARD_PORT, port) as forward:
        address = f"http://{LOOPBACK}:{forward.port}/"
        with login_link(token, address) as link:
            terminal.note(f"Open this link, which logs in to the dashboard at {address}. Ctrl-C ends the forwarding.")
            terminal.say(link)
            forward.wait()
