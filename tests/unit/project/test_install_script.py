"""`make install` in a scratch checkout. uv is a stand-in that only notes what it is asked."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.common import CHECKOUT


@pytest.mark.parametrize("is_ours", [True, False])
def test_an_environment_on_another_python_than_ours_is_made_again(tmp_path, is_ours):
    for name in ("scripts/install.sh", "pyproject.toml", "requirements/dev.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(CHECKOUT / name, tmp_path / name)
    venv.create(tmp_path / ".venv", symlinks=True)
    ours = tmp_path / "tools/python"
    (ours / "bin").mkdir(parents=True)
    (ours / "bin/uv").write_text(f'#!/bin/sh\necho "$1" >> {tmp_path}/asked\n')
    (ours / "bin/uv").chmod(0o755)
    if is_ours:  # Python takes the folder that has its library for its base.
        (ours / "lib").symlink_to(Path(sys.base_prefix, "lib"))
        shutil.copy(Path(sys.executable).resolve(), ours / "bin/python")
        shutil.rmtree(tmp_path / ".venv")
        subprocess.run([ours / "bin/python", "-m", "venv", "--without-pip", tmp_path / ".venv"], check=True)

    subprocess.run([tmp_path / "scripts/install.sh"], env=os.environ | {"NRL_TOOLS": str(ours.parent)}, check=True)
    assert (tmp_path / "asked").read_text().split() == ["venv"] * (not is_ours) + ["pip", "pip"]
