"""Fills in the essentials in a terminal, from flags and from answers."""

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
_NONE = "-"
# By their flags, in the order in which they are asked.
FIELDS_BY_FLAG: dict[str, FormField] = {
    "name": essentials.NAME,
    "algorithm": essentials.ALGORITHM,
    "model": essentials.MODEL,
    "data": essentials.DATA,
    "subset": essentials.SUBSET,
    "reward": essentials.REWARDS / 0 / "name",
    "gpus": essentials.GPUS,
    "pods": essentials.PODS,
    "gpu-type": essentials.GPU_TYPE,
    "claim": essentials.CLAIM,
    "uri": essentials.URI,
}
_LABELS = {field: label for labels in essentials.GROUPS.values() for field, label in labels.items()}
_LABELS[FIELDS_BY_FLAG["reward"]] = "Reward"
_SAMPLES = {essentials.SUBSET: "main", essentials.GPU_TYPE: "any", essentials.CLAIM: "any", essentials.URI: "s3://any"}


def fill(sheet: FormState, given: dict[str, str], *, interactive: bool) -> None:
    """`given` has the flags' texts."""
    for flag, text in given.items():
        _answer(sheet, FIELDS_BY_FLAG[flag], text)
    _require_sound(sheet, given, only_given=True)
    if interactive:
        offers = _offers()
        terminal.note(f"Enter takes what is in brackets, and {_NONE} leaves a field unset.")
        for field in (field for flag, field in FIELDS_BY_FLAG.items() if flag not in given):
            if _is_worth_asking(sheet, field):
                _ask(sheet, field, offers)
    _require_sound(sheet, given, only_given=False)


def _answer(sheet: FormState, field: FormField, text: str) -> None:
    sheet.put(field, field.parse(text))
    sheet.tidy(field)


def _require_sound(sheet: FormState, given: dict[str, str], *, only_given: bool) -> None:
    """Until the questions are over, a flag may be at odds with an answer that is yet to come."""
    result = sheet.result()
    problems = []
    for flag in given:
        if not result.relevance.applies(_asked_as(FIELDS_BY_FLAG[flag])):
            problems.append(f"--{flag}: {sheet.get(essentials.ALGORITHM)} has no use for it; leave it out")
    for fault in result.faults:
        flags = [flag for flag in given if _concerns(fault, FIELDS_BY_FLAG[flag])]
        if not only_given or (flags and "subset" not in flags):
            problems.append(
                one_line(f"{' and '.join(f'--{flag}' for flag in flags)}: {_worded(fault)}".removeprefix(": "))
            )
    if problems:
        raise UserError(*problems)


def _asked_as(field: FormField) -> FormField:
    return essentials.REWARDS if essentials.REWARDS.holds(field.place) else field


def _concerns(fault: Fault, field: FormField) -> bool:
    return _asked_as(field).holds(fault.place) or FormField(fault.place).holds(field.place)


def _worded(fault: Fault) -> str:
    if essentials.REWARDS.holds(fault.place) and not FIELDS_BY_FLAG["reward"].holds(fault.place):
        return f"{fault}; begin with another reward, and write this one into the manifest"
    return str(fault)


def _is_worth_asking(sheet: FormState, field: FormField) -> bool:
    """Not if it does nothing, or if the answers so far rule out any value."""
    if not sheet.result().relevance.applies(_asked_as(field)):
        return False
    if sample := _SAMPLES.get(field):
        _answer(sheet, field, sample)
        refused = any(_concerns(fault, field) for fault in sheet.result().faults)
        _answer(sheet, field, "")
        return not refused
    return True


def _ask(sheet: FormState, field: FormField, offers: ClusterOptions | None) -> None:
    usual = field.text(sheet.default(field) if sheet.get(field) is None else sheet.get(field))
    terminal.note(f"\n{field.description.replace('`', '')}")
    if known := suggestions(field, offers):
        terminal.note(f"  {', '.join(known)}")
    while True:
        text = typer.prompt(_LABELS[field], default=usual, show_default=bool(usual), err=True)
        _answer(sheet, field, "" if text.strip() == _NONE else text)
        if not (faults := [each for each in sheet.result().faults if _concerns(each, field)]):
            return
        for fault in faults:
            terminal.note(f"  {one_line(_worded(fault))}")


def _offers() -> ClusterOptions | None:
    """Those of the current context, if it answers at once."""
    found: list[ClusterOptions] = []

    def look() -> None:
        with suppress(UserError):
            found.append(ClusterOptions.of(Kubectl()))

    (thread := threading.Thread(target=look, daemon=True)).start()
    thread.join(_CLUSTER_SECONDS)
    return next(iter(found), None)
