"""Exports the trained model in Hugging Face's format."""

import tempfile
from contextlib import suppress
from pathlib import Path

from nrl_api.storage import fs
from nrl_api.storage.model_export import ModelFolder
from nrl_api.storage.ownership import ForeignFileError
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.actors.train_group import TrainGroup
from nrl_trainer.models.pretrained import Pretrained


def prepare_export(directory: RunDirectory, model: Pretrained, train_group: TrainGroup) -> None:
    """Writes `model-files`, and finds out now, and not after the last step, if someone's files are in the way."""
    files = _files_but_weights(model, train_group)
    ModelFolder(directory.model).require_no_foreign_files(list(files))
    for name, data in files.items():
        with suppress(ForeignFileError):
            directory.owned.write(directory.model_files / name, data)


def export_model(directory: RunDirectory, model: Pretrained, train_group: TrainGroup, step: int, attempt: int) -> None:
    """Writes the train workers' weights, with the model's other files, to the run directory's `model`."""
    files = _files_but_weights(model, train_group)
    with directory.new_model(step, attempt, list(files)) as folder:
        train_group.export(folder)
        for name, data in files.items():
            fs.make_folder((folder / name).parent)
            with fs.writing(folder / name) as stream:
                stream.write(data)


def _files_but_weights(model: Pretrained, train_group: TrainGroup) -> dict[str, bytes]:
    """Returns the model's config, tokenizer and the like, by their paths."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_all_but_weights(Path(folder), train_group.config.export_precision)
        return {name: Path(folder, name).read_bytes() for name in fs.sizes(Path(folder))}
