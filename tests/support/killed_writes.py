"""Leaves files on a disk as a process does that is killed while it replaces one."""

from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest import mock

import pytest


class Killed(BaseException):
    """Stands for SIGKILL."""


@contextmanager
def killed_at_rename(number=1):
    """Ends the block just before its rename of that number, counted from 1. It gets no chance to remove a file."""
    numbers = count(1)
    replace = Path.replace

    def replace_or_die(source, target):
        if next(numbers) == number:
            raise Killed
        return replace(source, target)

    with mock.patch.object(Path, "replace", replace_or_die), mock.patch.object(Path, "unlink"), pytest.raises(Killed):
        yield
