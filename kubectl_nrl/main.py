"""The command line."""

import importlib
import io
import os
import pkgutil
import sys
from itertools import pairwise
from typing import Annotated

import typer

from kubectl_nrl import options, verbs
from kubectl_nrl.output import terminal
from nrl_api import __version__
from nrl_api.errors import UserError, one_line

_KUBECTL_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig")
# Typer has no flags with an optional value. Where these stand alone, they get theirs before it parses them.
BARE_VALUES = {("doctor", "--image"): options.AUTO, ("launch", "--keep-cluster"): "30m"}

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
for _module in pkgutil.iter_modules(verbs.__path__):
    _function = getattr(importlib.import_module(f"{verbs.__name__}.{_module.name}"), _module.name)
    app.command(_module.name.partition("_")[0])(_function)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Reinforcement-learning post-training of language models on Kubernetes."""
    if version or not context.invoked_subcommand:
        terminal.say(f"nrl {__version__}" if version else context.get_help())
        raise typer.Exit


def _verb_first(arguments: list[str]) -> list[str]:
    """kubectl takes its own flags on either side of the verb."""
    at = 0
    while at < len(arguments) and arguments[at].partition("=")[0] in _KUBECTL_FLAGS:
        at += 1 if "=" in arguments[at] else 2
    return [*arguments[at : at + 1], *arguments[:at], *arguments[at + 1 :]]


def normalized(arguments: list[str]) -> list[str]:
    """As Typer takes them: the verb first, and a value for each bare flag. What follows `--` is not ours."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    ours = _verb_first(arguments[:end])
    for at, (word, following) in enumerate(pairwise([*ours, "--"])):
        if (value := BARE_VALUES.get((ours[0], word))) and following.startswith("-"):
            ours[at] = f"{word}={value}"
    return [*ours, *arguments[end:]]


def run(arguments: list[str]) -> int:
    try:
        return int(typer.main.get_command(app).main(normalized(arguments), "kubectl nrl", standalone_mode=False) or 0)
    except UserError as error:
        for problem in error.problems:
            terminal.note(f"error: {one_line(problem)}")
        return 1
    except typer.TyperException as error:
        terminal.note(f"error: {one_line(error.format_message()).rstrip('.')}; see kubectl nrl --help")
        return 2
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python complains as it exits.
        return 141
    except OSError as error:
        terminal.note(f"error: {one_line(str(error))}")
        return 1


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Whatever the locale: manifests and logs are UTF-8.
    sys.exit(run(sys.argv[1:]))
