"""Brings the user's code, packages and data files into the driver's pod."""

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
_RESTARTED_FLAG = "--staged"


@dataclass(frozen=True)
class CodeSnapshot:
    """Where the copies of the user's code and data are, and what went wrong in fetching them."""

    project: Path | None = None  # Rewards are imported from here.
    workdir: Path | None = None  # Rewards run here.
    copies: Mapping[str, Path] = field(default_factory=dict)  # Of data sets and the chat template, by their paths.
    commit: str | None = None
    import_paths: tuple[str, ...] = ()
    worker_folders: tuple[Path, ...] = ()  # The folders that the worker pods need too.
    problems: tuple[str, ...] = ()

    @classmethod
    def prepare(cls, job_config: TrainingJobConfig, set_message: Callable[[str], None]) -> "CodeSnapshot":
        """Fetches the code and installs the packages.

        If libraries are to be overridden it starts this process anew, since that has imported some already.
        """
        code = job_config.spec.code or Code()
        folder = CodeFolder.in_pod_folder(job_config.pod_folder)
        problems: list[str] = []
        project = None
        paths = []
        restarted = _RESTARTED_FLAG in sys.argv
        if not restarted:
            with _collecting_problems(problems):
                code_fetch.stage(job_config)
            if code.packages and not folder.packages.is_dir():
                set_message(f"Installing {', '.join(code.packages)}")
                with _collecting_problems(problems):
                    installed = packages.install(code.packages, folder)
                    log.info("Installed %s", ", ".join(installed) or "nothing new")
                    code_fetch.keep_packages(job_config, packages.archive_file(folder))
        with _collecting_problems(problems):
            project = folder.project(code.path)
        with _collecting_problems(problems):
            paths = folder.import_paths(code.libraries or ())
        if paths and not problems and not restarted:
            os.environ["PYTHONPATH"] = search_path(paths, os.environ.get("PYTHONPATH"))
            os.execv(sys.executable, [*sys.orig_argv, _RESTARTED_FLAG])
        dependency_folders = [folder.path / LIBRARIES, folder.path / PACKAGES]
        return cls(
            project=project,
            copies=folder.copies,
            workdir=Path.cwd() if job_config.local and not (code.git or code.path) else project,
            commit=folder.commit,
            import_paths=tuple(paths),
            worker_folders=tuple(path for path in dependency_folders if path.is_dir()),
            problems=tuple(problems),
        )

    def copy_of(self, source: DataSet) -> Path | None:
        """Returns the copy that `launch` made of a data set's file, its folder, or the folder where its glob starts."""
        return self.copies.get(source.path)


@contextmanager
def _collecting_problems(problems: list[str]) -> Iterator[None]:
    """Keeps the user's mistakes for the preflight, which reports them along with all others."""
    try:
        yield
    except RetryableError:
        raise
    except UserError as error:
        problems.extend(error.problems)
