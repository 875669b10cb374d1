"""Brings a manifest or a run into the form."""

import json
from pathlib import Path

from kubectl_nrl.form.state import FormState, validate_document
from kubectl_nrl.manifest import base_paths, extends, reading
from nrl_api import names
from nrl_api.errors import UserError, one_line
from nrl_api.schema.base import Json


def from_file(file: Path, data: bytes | None = None) -> FormState:
    """A wrong value comes along, to be mended in the form. What has no place there is refused, and not dropped."""
    folder = reading.folder_of(file)
    draft, bases = extends.read(file, data)
    draft = base_paths.rebase(draft, folder) if bases else draft
    document = draft.plain()
    run, faults = validate_document(document)
    if refused := [each for each in faults if each.misshapen or each.place in (("apiVersion",), ("kind",))]:
        raise UserError(*(one_line(f"{draft.at(*each.place).origin.where}: {each}") for each in refused))
    if run and bases and (problems := base_paths.unreachable_code_errors(draft, run.spec, folder, bases)):
        raise UserError(*problems)
    return FormState(document, folder)


def from_run(run: Json, folder: Path) -> FormState:
    """The copy of a stopped run is meant to start. Defaults are left out, or they would override another preset."""
    document = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": run["metadata"]}
    document["spec"] = run["spec"] | {"suspend": None}
    whole = from_file(folder / run["metadata"]["name"], json.dumps(document).encode())
    return whole.without_defaults()
