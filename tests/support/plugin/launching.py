"""`launch --local` in a process of its own."""

import os
import subprocess

from tests.support.common import PLUGIN, tiny_run, write_manifest

STEPS = 12


def start(folder, output, *settings, flags=()):
    file = write_manifest(folder / "run.yaml", tiny_run(training={"steps": STEPS}, storage=None))
    command = [
        PLUGIN,
        "launch",
        "-f",
        file,
        "--local",
        "--output",
        output,
        *(f"--set={setting}" for setting in settings),
    ]
    command += flags
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.Popen(
        command, cwd="/", env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def launch(folder, output, *settings, flags=(), code=0):
    process = start(folder, output, *settings, flags=flags)
    out, err = process.communicate()
    assert process.returncode == code, out + err
    return err if code else out
