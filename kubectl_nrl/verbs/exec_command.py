"""`kubectl nrl exec` runs a command in a run's pod."""

import os
import subprocess
from enum import StrEnum
from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from nrl_api.errors import UserError

_SHELL = ["sh", "-c", "if command -v bash >/dev/null; then exec bash; else exec sh; fi"]


class PodRole(StrEnum):
    """The values of `--role`."""

    HEAD = "head"
    TRAINER = "trainer"
    ROLLOUT = "rollout"
    REWARDS = "rewards"
    EPISODES = "episodes"
    AUXILIARY = "auxiliary"


def exec_command(
    name: options.Run,
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="Unset: a shell.")] = None,
    role: Annotated[PodRole, typer.Option(help="The kind of pod.")] = PodRole.HEAD,
    index: Annotated[int, typer.Option(min=0, help="Which of the role's pods, from 0, in the order of names.")] = 0,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Run a command or a shell in one of a run's pods, and exit with its code."""
    from kubectl_nrl.cluster.live_pods import exec_arguments, live_pods

    kubectl = Kubectl(namespace, context, kubeconfig)
    pods = live_pods(kubectl, kubectl.get_run(name), role)
    if index >= len(pods):
        raise UserError(f"--index: the last running {role} pod of {name} has the index {len(pods) - 1}")
    flags = ("--stdin", "--tty") if os.isatty(0) and os.isatty(1) else ("--stdin",)
    command = command or _SHELL
    code = subprocess.call(kubectl.command(*exec_arguments(pods[index], *command, flags=flags)))
    raise typer.Exit(code if code >= 0 else 128 - code)  # As a shell reports a signal.
