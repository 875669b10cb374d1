"""Writes the files of a new project."""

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
_REWARD_FILE = "reward.py"
_SCHEMA_FILE = "rlrun.schema.json"
_MANIFEST_HEADER = f"""# yaml-language-server: $schema={_SCHEMA_FILE}
# Only what differs from the defaults. To see them all: kubectl nrl validate -f {MANIFEST}
"""
_EXAMPLE_REWARD = '''"""An example reward, which a manifest names as reward:score. Change it to suit your task."""

import re


def score(completions, answer):
    """Scores each completion: 1 if its last number is the answer's, 0.1 if it has another, and else 0.

    Name any other column of the data as an argument, and you get it too, as a list with an item for each completion.
    """
    scores = []
    for completion, expected in zip(completions, answer, strict=True):
        # A completion is text if its prompt is, and otherwise a list of chat messages.
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        number = last_number(text)
        if number is None:
            scores.append(0.0)
        elif number == last_number(str(expected)):
            scores.append(1.0)
        else:
            scores.append(0.1)
    return scores


def last_number(text):
    numbers = re.findall(r"-?\\d+(?:,\\d{3})*(?:\\.\\d+)?", text)
    return float(numbers[-1].replace(",", "")) if numbers else None
'''


def require_free_folder(folder: Path) -> None:
    """Raises unless the project's files can be written without replacing any."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise UserError(f"{folder} is no folder; choose another")
    if existing := [name for name in (MANIFEST, _REWARD_FILE, _SCHEMA_FILE) if os.path.lexists(folder / name)]:
        raise UserError(f"{folder} has {', '.join(existing)} already, and init replaces nothing; choose another folder")


def initial_state(folder: Path) -> FormState:
    """Returns the starter run, named after the folder and scored by the example reward."""
    state = essentials.starter_state(folder)
    slug = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).lstrip("-0123456789")
    if name := slug[:RUN_NAME_LENGTH].rstrip("-"):
        state.put(essentials.NAME, name)
    state.put(essentials.REWARDS, [{"name": "reward:score"}])
    return state


def write(folder: Path, state: FormState) -> list[str]:
    """Writes the project's files, and returns their names."""
    for field in (essentials.MODEL, essentials.DATA):
        state.put(field, _relative_to(folder, state.get(field)))
    result = state.result()
    files = {MANIFEST: _MANIFEST_HEADER + result.yaml}
    if result.relevance.applies(essentials.REWARDS):
        files[_REWARD_FILE] = _EXAMPLE_REWARD
    files[_SCHEMA_FILE] = editor_schema.text()
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        with (folder / name).open("x", encoding="utf-8") as file:
            file.write(text)
    return list(files)


def _relative_to(folder: Path, path: str) -> str:
    """Rewrites a path that was typed in the working directory to start at the manifest's folder. A hub's id stays."""
    path = os.path.expanduser(path)  # noqa: PTH111 - this never raises
    start, pattern = data_paths.split(path)
    is_local = data_paths.exists(Path(start), pattern) and not Path(path).is_absolute()
    return os.path.relpath(path, folder.resolve()) if is_local else path
