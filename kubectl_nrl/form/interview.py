"""Fills in the essential fields in a terminal, from flags and from the user's answers to prompts."""

import threading
from contextlib import suppress

import typer

from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.form import essentials
from kubectl_nrl.form.cluster_options import ClusterOptions, suggestions
from kubectl_nrl.form.fields import FormField
from kubectl_nrl.form.state import FormState
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError, one_line
from nrl_api.schema.validation import Fault

_CLUSTER_SECONDS = 3
_UNSET = "-"
_REWARD_NAME = essentials.REWARDS / 0 / "name"
# The user is prompted for them in this order.
FIELDS_BY_FLAG: dict[str, FormField] = {
    "name": essentials.NAME,
    "algorithm": essentials.ALGORITHM,
    "model": essentials.MODEL,
    "data": essentials.DATA,
    "subset": essentials.SUBSET,
    "reward": _REWARD_NAME,
    "gpus": essentials.GPUS,
    "pods": essentials.PODS,
    "gpu-type": essentials.GPU_TYPE,
    "claim": essentials.CLAIM,
    "uri": essentials.URI,
}
_LABELS = {field: label for labels in essentials.GROUPS.values() for field, label in labels.items()}
_LABELS[_REWARD_NAME] = "Reward"
# Each of these is valid, unless earlier answers rule out every value of its field.
_TRIAL_TEXTS = {
    essentials.SUBSET: "main",
    essentials.GPU_TYPE: "any",
    essentials.CLAIM: "any",
    essentials.URI: "s3://any",
}


def fill(state: FormState, flags: dict[str, str], *, interactive: bool) -> None:
    """Sets the fields that `flags` have texts for, and prompts for the rest. Raises if the run is then not valid."""
    for flag, text in flags.items():
        _enter(state, FIELDS_BY_FLAG[flag], text)
    _require_valid(state, flags, flags_only=True)
    if interactive:
        options = _fetch_options_if_quick()
        terminal.note(f"Enter takes what is in brackets, and {_UNSET} leaves a field unset.")
        for flag, field in FIELDS_BY_FLAG.items():
            if flag not in flags and _is_worth_prompting(state, field):
                _prompt(state, field, options)
    _require_valid(state, flags, flags_only=False)


def _enter(state: FormState, field: FormField, text: str) -> None:
    state.put(field, field.parse(text))
    state.remove_empty_parents(field)


def _require_valid(state: FormState, flags: dict[str, str], *, flags_only: bool) -> None:
    """Raises the form's faults, each with the flags that it concerns.

    With `flags_only`, it leaves out those that an answer yet to come may put right.
    """
    result = state.result()
    problems = []
    for flag in flags:
        if not result.relevance.applies(_scope(FIELDS_BY_FLAG[flag])):
            problems.append(f"--{flag}: {state.get(essentials.ALGORITHM)} has no use for it; leave it out")
    for fault in result.faults:
        blamed_flags = [f"--{flag}" for flag in flags if _concerns(fault, FIELDS_BY_FLAG[flag])]
        if flags_only and (not blamed_flags or "--subset" in blamed_flags):
            continue
        prefix = f"{' and '.join(blamed_flags)}: " if blamed_flags else ""
        problems.append(one_line(prefix + _describe(fault)))
    if problems:
        raise UserError(*problems)


def _scope(field: FormField) -> FormField:
    """Returns the part of the manifest that a prompt stands for. A reward's name stands for all of `spec.rewards`."""
    return essentials.REWARDS if essentials.REWARDS.contains(field.place) else field


def _concerns(fault: Fault, field: FormField) -> bool:
    """Whether the fault lies within the field's scope, or is one of a section above it."""
    return _scope(field).contains(fault.place) or FormField(fault.place).contains(field.place)


def _describe(fault: Fault) -> str:
    if essentials.REWARDS.contains(fault.place) and not _REWARD_NAME.contains(fault.place):
        return f"{fault}; begin with another reward, and write this one into the manifest"
    return str(fault)


def _faults_of(state: FormState, field: FormField) -> list[Fault]:
    return [fault for fault in state.result().faults if _concerns(fault, field)]


def _is_worth_prompting(state: FormState, field: FormField) -> bool:
    """Whether the field would do something in this run, and the answers so far allow it a value."""
    if not state.result().relevance.applies(_scope(field)):
        return False
    if field not in _TRIAL_TEXTS:
        return True
    _enter(state, field, _TRIAL_TEXTS[field])
    faults = _faults_of(state, field)
    _enter(state, field, "")
    return not faults


def _prompt(state: FormState, field: FormField, options: ClusterOptions | None) -> None:
    """Prompts for a field until its value is valid."""
    value = state.get(field)
    default_text = field.format(state.default(field) if value is None else value)
    terminal.note(f"\n{field.description.replace('`', '')}")
    if suggested_values := suggestions(field, options):
        terminal.note(f"  {', '.join(suggested_values)}")
    while True:
        text = typer.prompt(_LABELS[field], default=default_text, show_default=bool(default_text), err=True)
        _enter(state, field, "" if text.strip() == _UNSET else text)
        faults = _faults_of(state, field)
        if not faults:
            return
        for fault in faults:
            terminal.note(f"  {one_line(_describe(fault))}")


def _fetch_options_if_quick() -> ClusterOptions | None:
    """Returns the options of the current context's cluster, or None unless it responds at once."""
    options = None

    def fetch() -> None:
        nonlocal options
        with suppress(UserError):
            options = ClusterOptions.fetch(Kubectl())

    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(_CLUSTER_SECONDS)
    return options
