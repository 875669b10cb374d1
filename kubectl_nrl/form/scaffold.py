"""The files of a new project."""

import os
import re
from pathlib import Path

from kubectl_nrl.form import essentials
from kubectl_nrl.form.state import FormState
from kubectl_nrl.manifest import editor_schema
from nrl_api.errors import UserError
from nrl_api.schema.string_types import RUN_NAME_LENGTH
from nrl_api.storage import data_paths

MANIFEST = "run.yaml"
_REWARD = "reward.py"
_SCHEMA = "rlrun.schema.json"
_HEADING = f"""# yaml-language-server: $schema={_SCHEMA}
# Only what differs from the defaults. To see them all: kubectl nrl validate -f {MANIFEST}
"""
_EXAMPLE = '''"""An example reward, which a manifest names as reward:score. Change it to suit your task."""

import re


def score(completions, answer):
    """A number for each reply: 1 if its last number is the answer's, 0.1 if it has another, and else 0.

    Name any other column of the data as an argument, and you get it too, as a list with an item for each reply.
    """
    scores = []
    for completion, expected in zip(completions, answer, strict=True):
        # A reply is text if its prompt is, and otherwise a list of chat messages.
        found = last_number(completion if isinstance(completion, str) else completion[-1]["content"])
        scores.append(0.0 if found is None else 1.0 if found == last_number(str(expected)) else 0.1)
    return scores


def last_number(text):
    numbers = re.findall(r"-?\\d+(?:,\\d{3})*(?:\\.\\d+)?", text)
    return float(numbers[-1].replace(",", "")) if numbers else None
'''


def require_free_folder(folder: Path) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise UserError(f"{folder} is no folder; choose another")
    if taken := [name for name in (MANIFEST, _REWARD, _SCHEMA) if os.path.lexists(folder / name)]:
        raise UserError(f"{folder} has {', '.join(taken)} already, and init replaces nothing; choose another folder")


def initial_state(folder: Path) -> FormState:
    sheet = essentials.starter_state(folder)
    words = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).lstrip("-0123456789")
    if name := words[:RUN_NAME_LENGTH].rstrip("-"):
        sheet.put(essentials.NAME, name)
    sheet.put(essentials.REWARDS, [{"name": "reward:score"}])
    return sheet


def write(folder: Path, sheet: FormState) -> list[str]:
    for field in (essentials.MODEL, essentials.DATA):
        sheet.put(field, _from(folder, sheet.get(field)))
    result = sheet.result()
    example = {_REWARD: _EXAMPLE} if result.relevance.applies(essentials.REWARDS) else {}
    files = {MANIFEST: _HEADING + result.yaml, **example, _SCHEMA: editor_schema.text()}
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        with (folder / name).open("x", encoding="utf-8") as file:
            file.write(text)
    return list(files)


def _from(folder: Path, path: str) -> str:
    """A path was typed from here, and the manifest's start at its own folder. A hub's id stays."""
    path = os.path.expanduser(path)  # noqa: PTH111 - this never raises
    start, pattern = data_paths.split(path)
    is_here = data_paths.exists(Path(start), pattern) and not Path(path).is_absolute()
    return os.path.relpath(path, folder.resolve()) if is_here else path
