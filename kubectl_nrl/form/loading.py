"""Loads a manifest or an existing run into the form."""

import json
from pathlib import Path

from kubectl_nrl.form.state import FormState, validate_document
from kubectl_nrl.manifest import base_paths, extends, reading
from nrl_api import names
from nrl_api.errors import UserError, one_line
from nrl_api.schema.base import Json


def from_file(file: Path, data: bytes | None = None) -> FormState:
    """Loads a manifest, from `data` if it was uploaded.

    A wrong value is loaded, to be corrected in the form. What the form has no input for is refused, and not dropped.
    """
    folder = reading.folder_of(file)
    root, bases = extends.read(file, data)
    if bases:
        root = base_paths.rebase(root, folder)
    document = root.plain()
    run, faults = validate_document(document)
    problems = []
    for fault in faults:
        if fault.misshapen or fault.place in (("apiVersion",), ("kind",)):
            problems.append(one_line(f"{root.at(*fault.place).origin.where}: {fault}"))
    if run and bases:
        problems += base_paths.unreachable_code_errors(root, run.spec, folder, bases)
    if problems:
        raise UserError(*problems)
    return FormState(document, folder)


def from_run(run: Json, folder: Path) -> FormState:
    """Loads a copy of a run.

    The copy of a stopped run is meant to start. Defaults are left out, or they would override another preset.
    """
    document = {
        "apiVersion": names.API_VERSION,
        "kind": names.KIND,
        "metadata": run["metadata"],
        "spec": run["spec"] | {"suspend": None},
    }
    state = from_file(folder / run["metadata"]["name"], json.dumps(document).encode())
    return state.without_defaults()
