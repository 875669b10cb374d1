"""The command line: makes a verb of each module in `verbs/`, and turns errors into messages and exit codes."""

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
    _verb = _module.name.partition("_")[0]
    app.command(_verb)(_function)
_VERB_NAMES = {command.name for command in app.registered_commands}


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Reinforcement-learning post-training of language models on Kubernetes."""
    if version:
        terminal.say(f"nrl {__version__}")
        raise typer.Exit
    if not context.invoked_subcommand:
        terminal.say(context.get_help())
        raise typer.Exit


def _verb_first(arguments: list[str]) -> list[str]:
    """Moves the verb to the front, since kubectl takes its own flags on either side of it."""
    verb_index = 0
    while verb_index < len(arguments) and arguments[verb_index].partition("=")[0] in _KUBECTL_FLAGS:
        verb_index += 1 if "=" in arguments[verb_index] else 2
    verb = arguments[verb_index : verb_index + 1]
    return verb + arguments[:verb_index] + arguments[verb_index + 1 :]


def normalized(arguments: list[str]) -> list[str]:
    """Returns the arguments as Typer takes them: the verb first, and a value for each bare flag.

    What follows `--` is the user's own command, and stays as it is.
    """
    end = arguments.index("--") if "--" in arguments else len(arguments)
    words = _verb_first(arguments[:end])
    for index, (word, next_word) in enumerate(pairwise([*words, "--"])):
        bare_value = BARE_VALUES.get((words[0], word))
        if bare_value and next_word.startswith("-"):
            words[index] = f"{word}={bare_value}"
    return words + arguments[end:]


def run(arguments: list[str]) -> int:
    """Runs a command line, prints its errors, and returns its exit code."""
    try:
        command = typer.main.get_command(app)
        return int(command.main(normalized(arguments), "kubectl nrl", standalone_mode=False) or 0)
    except UserError as error:
        for problem in error.problems:
            terminal.note(f"error: {one_line(problem)}")
        return 1
    except typer.TyperException as error:
        verbs_given = [word for word in normalized(arguments)[:1] if word in _VERB_NAMES]
        help_command = " ".join(["kubectl nrl", *verbs_given, "--help"])
        terminal.note(f"error: {one_line(error.format_message()).rstrip('.')}; see {help_command}")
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
    """Runs `kubectl-nrl`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Whatever the locale: manifests and logs are UTF-8.
    sys.exit(run(sys.argv[1:]))
