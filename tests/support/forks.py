"""A fork of the trainer, as a user would make one to debug a rank."""

import shutil

from tests.support.common import CHECKOUT


def fork_trainer(folder, *insertions):
    """Each insertion is a file, the start of one of its lines, and the code to put before that line."""
    fork = folder / "nrl_trainer"
    shutil.copytree(CHECKOUT / "trainer/nrl_trainer", fork, ignore=shutil.ignore_patterns("__pycache__"))
    for file, start, code in insertions:
        lines = (fork / file).read_text().splitlines()
        (at,) = (at for at, line in enumerate(lines) if line.lstrip().startswith(start))
        lines.insert(at, lines[at].partition(start)[0] + code)
        (fork / file).write_text("\n".join(lines) + "\n")
    return fork
