"""`kubectl nrl data` previews a run's data sets."""

import importlib
import json
from bisect import bisect_left
from collections import Counter
from contextlib import chdir
from importlib.util import find_spec
from itertools import accumulate, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kubectl_nrl import options
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError, one_line, suggestion

if TYPE_CHECKING:
    from nrl_api.spec.data import Data

_DEFAULT_ROWS = 3
# These mark the tokens of the loss mask.
_LOSS_START = "⟦"
_LOSS_END = "⟧"


def data(
    file: options.File,
    settings: options.Settings = None,
    rows: Annotated[
        int | None, typer.Option(min=0, help=f"Rows to show of each set. Unset: {_DEFAULT_ROWS}, or all with -o json.")
    ] = None,
    only: Annotated[
        str | None,
        typer.Option(metavar="SET", help="train, warmUp, expert, or the name of a source or an evaluation set."),
    ] = None,
    output: options.JsonLinesOutput = None,
) -> None:
    """Show a run's rows as the model will see them, with their lengths and what is dropped. Needs no cluster."""
    from kubectl_nrl.manifest.loading import NAME_THE_MODEL, load
    from nrl_api.spec.pods import STORAGE_PATH

    manifest = load(file, settings, None)
    spec = manifest.run.spec
    if not spec.data or not spec.data.sets:
        raise UserError("spec.data: this run names no data set, so there are no rows to show")
    if spec.model and spec.model.from_run:
        raise UserError(f"spec.model.fromRun: data needs the model's tokenizer on this machine; {NAME_THE_MODEL}")
    if spec.model and Path(spec.model.name).is_relative_to(STORAGE_PATH) and not Path(spec.model.name).is_dir():
        raise UserError(
            f"spec.model.name: {spec.model.name} is a path on the cluster, and data needs the tokenizer here; "
            "name the hub's model, or a folder with that tokenizer, with --set model.name=NAME"
        )
    if not all(map(find_spec, ("torch", "transformers"))):
        raise UserError("data needs the trainer; install nrl again with its extra, as nrl[trainer]")
    fields = _select_sets(spec.data, only, one_kind=bool(output))
    with chdir(manifest.folder):
        # It is imported by name, and so is untyped: a bare install's modules may not import the trainer's libraries.
        previews = importlib.import_module("nrl_trainer.preflight.preview").previews(spec, fields)
        for field, preview in previews.items():
            if output:
                set_column = {"set": _set_name(spec.data, field)} if len(fields) > 1 else {}
                for row in islice(preview, rows):
                    print(json.dumps(preview.record(row, set_column)))
            else:
                if field != fields[0]:
                    terminal.say("")
                terminal.say(f"data.{field}: {spec.data.sets[field].path}")
                _print_preview(preview, _DEFAULT_ROWS if rows is None else rows)
            for warning in preview.warnings():
                terminal.note(f"warning: {warning}")
            has_read_all_rows = not output or rows is None
            if has_read_all_rows:
                preview.require_rows()


def _select_sets(data_spec: "Data", only: str | None, *, one_kind: bool) -> list[str]:
    """Returns the fields, under `spec.data`, of the sets to show.

    With `one_kind` and no `only`, they are the sets to train on, or the next kind of sets if there are none.
    """
    fields = sorted(data_spec.sets, key=lambda field: not field.startswith(("train", "mixture")))
    if only is None:
        return [field for field in fields if not one_kind or _set_kind(field) == _set_kind(fields[0])]
    if matches := [field for field in fields if only in (field, _set_kind(field))]:
        return matches
    if matches := [field for field in fields if only == _set_name(data_spec, field)]:
        return matches
    names = [_set_name(data_spec, field) for field in fields]
    raise UserError(f"--only: this run has no set {only}; {suggestion(only, names)}")


def _set_name(data_spec: "Data", field: str) -> str:
    return getattr(data_spec.sets[field], "name", field)


def _set_kind(field: str) -> str:
    """Returns the field without its index: `eval` for `eval[0]`."""
    return field.partition("[")[0]


def _print_preview(preview: Any, row_count: int) -> None:
    """Prints the first rows, and then the statistics of all rows."""
    for index, row in enumerate(preview):
        if index < row_count:
            terminal.say(f"\n{_format_row(preview, row)}")
    terminal.say(f"\n{preview.validation}")
    for reason, where in preview.first_dropped.items():
        terminal.say(f"  the first for {reason}: {one_line(where)}")
    if preview.lengths:
        statistics = [(name, *_length_statistics(lengths)) for name, lengths in preview.lengths.items()]
        terminal.say(terminal.table([("TOKENS", "LEAST", "MEDIAN", "95%", "MOST", "TOTAL"), *statistics]))


def _format_row(preview: Any, row: Any) -> str:
    heading = one_line(preview.location(row))
    if row.dropped:
        heading += f" (dropped: {row.dropped})"
    elif row.truncated:
        heading += " (truncated)"
    lines = [heading]
    for (name, spans), sequence in zip(preview.spans(row).items(), row.sequences, strict=True):
        title = "conversation" if name == "reply" else name
        bound = "at least " if sequence.partial and row.dropped else ""
        summary = f"  {title}: {bound}{len(sequence.tokens)} tokens"
        if sequence.loss_mask:
            summary += f", of which the {sum(sequence.loss_mask)} in {_LOSS_START}{_LOSS_END} are learned"
        text = "".join(f"{_LOSS_START}{span}{_LOSS_END}" if has_loss else span for span, has_loss in spans)
        lines += [summary, terminal.indented(text, "  │ ")]
    for column, value in preview.columns(row).items():
        entry = f"{column} = {json.dumps(value, ensure_ascii=False)}"
        lines.append(f"  {one_line(entry, 200)}")
    return "\n".join(lines)


def _length_statistics(counts: Counter[int]) -> list[int]:
    """Returns the least, the median, the 95th percentile, the most and the sum, given how often each length occurs."""
    lengths = sorted(counts)
    cumulative_counts = list(accumulate(counts[length] for length in lengths))
    quantiles = [lengths[bisect_left(cumulative_counts, share * counts.total())] for share in (0, 0.5, 0.95, 1)]
    total = sum(length * count for length, count in counts.items())
    return [*quantiles, total]
