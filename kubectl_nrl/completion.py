"""Shell completion. kubectl runs `kubectl_complete-nrl` with the words so far, the last of them unfinished.

The answer is a choice on each line, and then one of Cobra's directives. Verbs and flags come from the Typer app, and a
value's kind from its type or its metavar: `RUN`, `FILE`, `PATH` or `DIR`.
"""

import re
import sys
from dataclasses import dataclass, field
from enum import IntEnum

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.main import BARE_VALUES, app, normalized
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError, one_line
from nrl_api.names import RESOURCE

_SECONDS = 3


class CobraDirective(IntEnum):
    FILES = 0
    NO_FILES = 4
    FOLDERS = 16


@dataclass(frozen=True)
class ShellCompletion:
    choices: dict[str, str] = field(default_factory=dict)  # Each with its description.
    directive: CobraDirective = CobraDirective.NO_FILES


def flags_of(command: TyperCommand | TyperGroup) -> dict[str, TyperOption]:
    parameters = command.get_params(typer.Context(command, help_option_names=["-h", "--help"]))
    options = (parameter for parameter in parameters if isinstance(parameter, TyperOption))
    return {flag: option for option in options for flag in (*option.opts, *option.secondary_opts)}


def complete(words: list[str]) -> ShellCompletion:
    *before, word = words or [""]
    if "--" in before:
        return ShellCompletion()
    root = typer.main.get_command(app)
    assert isinstance(root, TyperGroup)
    verbs = {name: verb for name, verb in root.commands.items() if isinstance(verb, TyperCommand) and not verb.hidden}
    name = next(iter(normalized(before)), "")
    command = verbs.get(name, root)
    # kubectl's own flags may come before the verb.
    flags = flags_of(command) if name in verbs else _kubectl_flags(verbs["status"]) | flags_of(root)
    given, arguments, awaited = _parse(before, flags)
    kubectl = Kubectl(given.get("--namespace"), given.get("--context"), given.get("--kubeconfig"))

    if awaited and not (word.startswith("-") and (name, awaited.opts[0]) in BARE_VALUES):
        return _values(awaited, word, kubectl)
    if word.startswith("-"):
        flag, equals, value = word.partition("=")
        if equals:
            return _values(flags[flag], value, kubectl) if flag in flags else ShellCompletion()
        return _matching(word, {flag: option.help or "" for flag, option in flags.items() if not option.hidden})
    if not arguments:
        return _matching(word, {name: verb.get_short_help_str(100) for name, verb in verbs.items()})
    expected = [parameter for parameter in command.params if isinstance(parameter, TyperArgument)]
    for at, argument in enumerate(expected, 1):
        if at == len(arguments) or (at < len(arguments) and argument.nargs < 0):
            return _values(argument, word, kubectl)
    return ShellCompletion()


def _kubectl_flags(verb: TyperCommand) -> dict[str, TyperOption]:
    return {flag: option for flag, option in flags_of(verb).items() if option.opts[0][2:] in vars(Kubectl())}


def _parse(words: list[str], flags: dict[str, TyperOption]) -> tuple[dict[str, str], list[str], TyperOption | None]:
    """The flags' values, the verb and its arguments, and the flag whose value comes next."""
    given: dict[str, str] = {}
    arguments = []
    awaited = None
    for word in words:
        if word.startswith("-") and word != "-":
            flag, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:].lstrip("="))
            option = flags.get(flag)
            awaited = option if option and word == flag and not option.is_flag else None
            if option:
                given[option.opts[0]] = value
        elif awaited:
            given[awaited.opts[0]] = word
            awaited = None
        else:
            arguments.append(word)
    return given, arguments, awaited


def _values(parameter: TyperOption | TyperArgument, word: str, kubectl: Kubectl) -> ShellCompletion:
    kind = parameter.type_descriptor
    metavar = parameter.metavar or ""
    flag = parameter.opts[0]
    if kind.choices:
        return _matching(word, {str(getattr(choice, "value", choice)): "" for choice in kind.choices})
    if re.match(r"\[?RUN\b", metavar):
        return _names(word, kubectl, "get", RESOURCE)
    if flag == "--namespace":
        return _names(word, kubectl, "get", "namespaces")
    if flag == "--context":
        return _names(word, kubectl, "config", "get-contexts")
    if metavar == "DIR":
        return ShellCompletion(directive=CobraDirective.FOLDERS)
    is_file = metavar in ("FILE", "PATH") or kind.is_path or flag in ("--kubeconfig", "--output")
    return ShellCompletion(directive=CobraDirective.FILES if is_file else CobraDirective.NO_FILES)


def _names(word: str, kubectl: Kubectl, *command: str) -> ShellCompletion:
    try:
        lines = kubectl(*command, "--output=name", seconds=_SECONDS).decode(errors="replace").splitlines()
    except (UserError, OSError):
        return ShellCompletion()  # An error would land in the middle of the user's command line.
    return _matching(word, {line.partition("/")[2] if command[0] == "get" else line: "" for line in lines})


def _matching(word: str, choices: dict[str, str]) -> ShellCompletion:
    return ShellCompletion({choice: description for choice, description in choices.items() if choice.startswith(word)})


def main() -> None:
    answer = complete(sys.argv[1:])
    for choice, description in answer.choices.items():
        terminal.say(f"{choice}\t{one_line(description)}".rstrip())
    terminal.say(f":{answer.directive.value}")
