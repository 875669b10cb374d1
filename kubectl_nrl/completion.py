"""Shell completion. kubectl runs `kubectl_complete-nrl` with the words so far, the last of them unfinished.

The response is a choice on each line, and then one of Cobra's directives. Verbs and flags come from the Typer app, and
a value's kind from its type or its metavar: `RUN`, `FILE`, `PATH` or `DIR`.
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

_TIMEOUT_SECONDS = 3


class CobraDirective(IntEnum):
    """What the shell should offer besides the choices."""

    FILES = 0
    NO_FILES = 4
    FOLDERS = 16


@dataclass(frozen=True)
class ShellCompletion:
    """What may complete the unfinished word."""

    choices: dict[str, str] = field(default_factory=dict)  # Each choice maps to its description.
    directive: CobraDirective = CobraDirective.NO_FILES


def flags_of(command: TyperCommand | TyperGroup) -> dict[str, TyperOption]:
    """Returns the command's options by every spelling of their flags, such as `-o` and `--output`."""
    parameters = command.get_params(typer.Context(command, help_option_names=["-h", "--help"]))
    options = (parameter for parameter in parameters if isinstance(parameter, TyperOption))
    return {flag: option for option in options for flag in (*option.opts, *option.secondary_opts)}


def complete(words: list[str]) -> ShellCompletion:
    """Returns what may complete the last of `words`."""
    *finished_words, prefix = words or [""]
    if "--" in finished_words:
        return ShellCompletion()
    root = typer.main.get_command(app)
    assert isinstance(root, TyperGroup)
    verbs = {name: verb for name, verb in root.commands.items() if isinstance(verb, TyperCommand) and not verb.hidden}
    verb_name = next(iter(normalized(finished_words)), "")
    command = verbs.get(verb_name, root)
    flags = flags_of(command)
    if verb_name not in verbs:  # kubectl's own flags may come before the verb.
        flags = _kubectl_flags(verbs["status"]) | flags
    values, positionals, open_option = _parse(finished_words, flags)
    kubectl = Kubectl(values.get("--namespace"), values.get("--context"), values.get("--kubeconfig"))

    if open_option:
        stays_bare = prefix.startswith("-") and (verb_name, open_option.opts[0]) in BARE_VALUES
        if not stays_bare:
            return _complete_value(open_option, prefix, kubectl)
    if prefix.startswith("-"):
        return _complete_flag(flags, prefix, kubectl)
    if not positionals:
        return _matching(prefix, {name: verb.get_short_help_str(100) for name, verb in verbs.items()})
    arguments = [parameter for parameter in command.params if isinstance(parameter, TyperArgument)]
    for position, argument in enumerate(arguments, 1):  # The verb has the position 0.
        is_variadic = argument.nargs < 0
        if position == len(positionals) or (position < len(positionals) and is_variadic):
            return _complete_value(argument, prefix, kubectl)
    return ShellCompletion()


def _kubectl_flags(verb: TyperCommand) -> dict[str, TyperOption]:
    """Returns those of the verb's flags that are passed on to kubectl."""
    kubectl_options = {f"--{name}" for name in vars(Kubectl())}
    return {flag: option for flag, option in flags_of(verb).items() if option.opts[0] in kubectl_options}


def _parse(words: list[str], flags: dict[str, TyperOption]) -> tuple[dict[str, str], list[str], TyperOption | None]:
    """Returns the flags' values, the verb with its arguments, and the option whose value comes next, if any."""
    values: dict[str, str] = {}
    positionals = []
    open_option = None
    for word in words:
        if word.startswith("-") and word != "-":
            flag, value = _split_flag(word)
            option = flags.get(flag)
            open_option = option if option and word == flag and not option.is_flag else None
            if option:
                values[option.opts[0]] = value
        elif open_option:
            values[open_option.opts[0]] = word
            open_option = None
        else:
            positionals.append(word)
    return values, positionals, open_option


def _split_flag(word: str) -> tuple[str, str]:
    """Splits `--output=json`, `-o=json` or `-ojson` into the flag and its value."""
    if word.startswith("--"):
        flag, _, value = word.partition("=")
        return flag, value
    return word[:2], word[2:].lstrip("=")


def _complete_flag(flags: dict[str, TyperOption], prefix: str, kubectl: Kubectl) -> ShellCompletion:
    name, equals, value_prefix = prefix.partition("=")
    if not equals:
        return _matching(prefix, {flag: option.help or "" for flag, option in flags.items() if not option.hidden})
    if name in flags:
        return _complete_value(flags[name], value_prefix, kubectl)
    return ShellCompletion()


def _complete_value(parameter: TyperOption | TyperArgument, prefix: str, kubectl: Kubectl) -> ShellCompletion:
    value_type = parameter.type_descriptor
    metavar = parameter.metavar or ""
    flag = parameter.opts[0]
    if value_type.choices:
        return _matching(prefix, {str(getattr(choice, "value", choice)): "" for choice in value_type.choices})
    if re.match(r"\[?RUN\b", metavar):
        return _complete_name(prefix, kubectl, "get", RESOURCE)
    if flag == "--namespace":
        return _complete_name(prefix, kubectl, "get", "namespaces")
    if flag == "--context":
        return _complete_name(prefix, kubectl, "config", "get-contexts")
    if metavar == "DIR":
        return ShellCompletion(directive=CobraDirective.FOLDERS)
    is_file = metavar in ("FILE", "PATH") or value_type.is_path or flag in ("--kubeconfig", "--output")
    return ShellCompletion(directive=CobraDirective.FILES if is_file else CobraDirective.NO_FILES)


def _complete_name(prefix: str, kubectl: Kubectl, *command: str) -> ShellCompletion:
    """Completes from the names that a kubectl command lists."""
    try:
        names = kubectl(*command, "--output=name", seconds=_TIMEOUT_SECONDS).decode(errors="replace").splitlines()
    except (UserError, OSError):
        return ShellCompletion()  # An error would land in the middle of the user's command line.
    if command[0] == "get":
        names = [name.partition("/")[2] for name in names]
    return _matching(prefix, dict.fromkeys(names, ""))


def _matching(prefix: str, choices: dict[str, str]) -> ShellCompletion:
    return ShellCompletion({choice: text for choice, text in choices.items() if choice.startswith(prefix)})


def main() -> None:
    """Runs `kubectl_complete-nrl`."""
    completion = complete(sys.argv[1:])
    for choice, description in completion.choices.items():
        terminal.say(f"{choice}\t{one_line(description)}".rstrip())
    terminal.say(f":{completion.directive.value}")
