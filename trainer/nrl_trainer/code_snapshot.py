"""The user's code and data, as the driver has them."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from nrl_api.causes import RetryableError
from nrl_api.code_delivery import code_fetch
from nrl_api.errors import UserError
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.spec.code import Code
from nrl_api.spec.data import DataSet
from nrl_api.storage.code_folder import LIBRARIES, PACKAGES, CodeFolder, search_path
from nrl_pod import packages

log = logging.getLogger(__name__)
_AGAIN = "--staged"


@dataclass(frozen=True)
class CodeSnapshot:
    project: Path | None = None  # Rewards are imported from here.
    workdir: Path | None = None  # And run here.
    copies: Mapping[str, Path] = field(default_factory=dict)  # Of data sets and the chat template, by their paths.
    commit: str | None = None
    import_paths: tuple[str, ...] = ()
    worker_folders: tuple[Path, ...] = ()  # The folders that the worker pods need too.
    problems: tuple[str, ...] = ()

    @classmethod
    def prepare(cls, assignment: TrainingJobConfig, doing: Callable[[str], None]) -> "CodeSnapshot":
        """Starts this process anew if libraries are to be overridden, since it has imported some already."""
        code = assignment.spec.code or Code()
        folder = CodeFolder.in_pod_folder(assignment.door)
        problems: list[str] = []
        project = None
        paths = []
        if _AGAIN not in sys.argv:
            with _noting(problems):
                code_fetch.stage(assignment)
            if code.packages and not folder.packages.is_dir():
                doing(f"Installing {', '.join(code.packages)}")
                with _noting(problems):
                    log.info("Installed %s", ", ".join(packages.install(code.packages, folder)) or "nothing new")
                    code_fetch.keep_packages(assignment, packages.archive_file(folder))
        with _noting(problems):
            project = folder.project(code.path)
        with _noting(problems):
            paths = folder.import_paths(code.libraries or ())
        if paths and not problems and _AGAIN not in sys.argv:
            os.environ["PYTHONPATH"] = search_path(paths, os.environ.get("PYTHONPATH"))
            os.execv(sys.executable, [*sys.orig_argv, _AGAIN])
        return cls(
            project=project,
            copies=folder.copies,
            workdir=Path.cwd() if assignment.local and not (code.git or code.path) else project,
            commit=folder.commit,
            import_paths=tuple(paths),
            worker_folders=tuple(path for part in (LIBRARIES, PACKAGES) if (path := folder.path / part).is_dir()),
            problems=tuple(problems),
        )

    def copy_of(self, source: DataSet) -> Path | None:
        """Its file, its folder or the folder in which its glob starts, if `launch` has frozen it."""
        return self.copies.get(source.path)


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except RetryableError:
        raise
    except UserError as error:
        problems.extend(error.problems)
