"""An example in a process of its own, with a tiny model in place of its real one."""

import json
import os
import shutil
import subprocess

from nrl_api.storage.run_directory import RunDirectory
from tests.support.common import CHECKOUT, PLUGIN

TINY = ("model.name=./model", "model.dtype=float32", "cluster.trainer.gpus=0")
VOWELS = ("rollout.engine=transformers", "rewards[0].name=graders:vowels")


def copy_example(example, project, folder):
    """Puts a manifest, or an example's folder, beside the tiny project. Gives the manifest, or the folder."""
    source = CHECKOUT / "examples" / example
    shutil.copytree(project, folder, dirs_exist_ok=True)
    if source.is_dir():
        return shutil.copytree(source, folder, dirs_exist_ok=True)
    return shutil.copy(source, folder / source.name)


def start(file, *arguments, settings=(), output=subprocess.PIPE, **variables):
    command = [PLUGIN, *arguments, "-f", file, *(f"--set={setting}" for setting in (*TINY, *settings))]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "MLFLOW_"))}
    environment |= {"HF_HUB_OFFLINE": "1"} | variables
    return subprocess.Popen(command, cwd="/", env=environment, stdout=output, stderr=subprocess.STDOUT, text=True)


def launch_output(file, output, *settings, code=0, **variables):
    process = start(file, "launch", "--local", "--output", output, settings=settings, **variables)
    text, _ = process.communicate()
    assert process.returncode == code, text
    return text


def launch(file, output, *settings, **variables):
    launch_output(file, output, *settings, **variables)
    return RunDirectory(output)


def samples(directory):
    files = sorted((directory.path / "samples").iterdir())
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]
