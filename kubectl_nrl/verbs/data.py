import importlib
import json
from collections import Counter
from contextlib import chdir
from importlib.util import find_spec
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from kubectl_nrl import options
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError, one_line, suggestion

if TYPE_CHECKING:
    from nrl_api.spec.data import Data

_SHOWN = 3
_OPEN = "⟦"
_CLOSE = "⟧"


def data(
    file: options.File,
    settings: options.Settings = None,
    rows: Annotated[
        int | None, typer.Option(min=0, help=f"Rows to show of each set. Unset: {_SHOWN}, or all with -o json.")
    ] = None,
    only: Annotated[
        str | None,
        typer.Option(metavar="SET", help="train, warmUp, expert, or the name of a source or an evaluation set."),
    ] = None,
    output: Annotated[Literal["json"] | None, typer.Option("--output", "-o", help="Print an object a row.")] = None,
) -> None:
    """Show a run's rows as the model will see them, with their lengths and what is dropped. Needs no cluster."""
    from kubectl_nrl.manifest.loading import load

    manifest = load(file, settings, None)
    spec = manifest.run.spec
    if not spec.data or not spec.data.sets:
        raise UserError("spec.data: this run names no data set, so there are no rows to show")
    if not all(map(find_spec, ("torch", "transformers"))):
        raise UserError("data needs the trainer; install nrl again with its extra, as nrl[trainer]")
    fields = _chosen(spec.data, only, one_kind=bool(output))
    with chdir(manifest.folder):
        # By name, and so untyped: what a bare install has may not import what the trainer's extra brings.
        for field, preview in importlib.import_module("nrl_trainer.preflight.preview").previews(spec, fields).items():
            if output:
                source = {"set": _name(spec.data, field)} if len(fields) > 1 else {}
                for row in islice(preview, rows):
                    print(json.dumps(preview.record(row, source)))
            else:
                terminal.say(f"{'' if field == fields[0] else chr(10)}data.{field}: {spec.data.sets[field].path}")
                _describe(preview, _SHOWN if rows is None else rows)
            for warning in preview.warnings():
                terminal.note(f"warning: {warning}")
            if not output or rows is None:
                preview.require_rows()


def _name(sets: "Data", field: str) -> str:
    return getattr(sets.sets[field], "name", field)


def _chosen(sets: "Data", only: str | None, *, one_kind: bool) -> list[str]:
    """With `one_kind`, the rows to train on, and the others only where there are none."""
    fields = sorted(sets.sets, key=lambda field: not field.startswith(("train", "mixture")))
    if only is None:
        return [field for field in fields if not one_kind or _kind(field) == _kind(fields[0])]
    if found := [field for field in fields if only in (field, _kind(field))] or [
        field for field in fields if only == _name(sets, field)
    ]:
        return found
    raise UserError(f"--only: this run has no set {only}; {suggestion(only, [_name(sets, each) for each in fields])}")


def _kind(field: str) -> str:
    return field.partition("[")[0]


def _describe(preview: Any, shown: int) -> None:
    for count, row in enumerate(preview):
        if count < shown:
            terminal.say(f"\n{_row(preview, row)}")
    terminal.say(f"\n{preview.survey}")
    for reason, where in preview.first_dropped.items():
        terminal.say(f"  the first for {reason}: {one_line(where)}")
    if preview.lengths:
        figures = [(name, *_figures(lengths)) for name, lengths in preview.lengths.items()]
        terminal.say(terminal.table([("TOKENS", "LEAST", "MEDIAN", "95%", "MOST", "TOTAL"), *figures]))


def _row(preview: Any, row: Any) -> str:
    state = f"dropped: {row.dropped}" if row.dropped else "truncated" if row.truncated else ""
    lines = [f"{one_line(preview.where(row))}{f' ({state})' if state else ''}"]
    for (name, pieces), side in zip(preview.pieces(row).items(), row.sequences, strict=True):
        learned = f", of which the {sum(side.loss_mask)} in {_OPEN}{_CLOSE} are learned" if side.loss_mask else ""
        text = "".join(f"{_OPEN}{piece}{_CLOSE}" if own else piece for piece, own in pieces)
        title = "conversation" if name == "reply" else name
        count = f"at least {len(side.tokens)}" if side.partial and row.dropped else len(side.tokens)
        lines += [f"  {title}: {count} tokens{learned}", terminal.indented(text, "  │ ")]
    columns = preview.columns(row).items()
    lines += [f"  {one_line(f'{key} = {json.dumps(value, ensure_ascii=False)}', 200)}" for key, value in columns]
    return "\n".join(lines)


def _figures(lengths: Counter[int]) -> list[int]:
    ordered = sorted(lengths)
    ranks = list(zip(ordered, accumulate(lengths[length] for length in ordered), strict=True))
    at = [next(length for length, rank in ranks if rank >= share * lengths.total()) for share in (0, 0.5, 0.95, 1)]
    return [*at, sum(length * count for length, count in lengths.items())]
