"""Shows a run's progress: a bar on a terminal, and a line for each change elsewhere."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import TracebackType
from typing import Self

import rich.progress
from rich.console import Console

from kubectl_nrl.output import results, terminal
from nrl_api.status import Evaluated, Progress


class ProgressView:
    def __init__(self, *, has_steps: bool = True) -> None:
        console = Console(markup=False, highlight=False, emoji=False)
        columns = (rich.progress.BarColumn(30), rich.progress.TextColumn("{task.description}", markup=False))
        self._bar = rich.progress.Progress(*columns, console=console, refresh_per_second=2)
        self._task = self._bar.add_task("", total=None)
        self._live = console.is_interactive
        self._message: str | None = None
        self._step: int | None = None
        self._has_steps = has_steps
        self._evaluations: Sequence[Evaluated] = ()

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._live:
            self._bar.stop()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """While the user types."""
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()

    def print(self, line: str) -> None:
        self._bar.console.out(terminal.sanitize(line))

    def say(self, message: str | None) -> None:
        """Prints each new message once, except those that only repeat the bar."""
        if message and message != self._message and not message.startswith(("Training: ", "Generating: ")):
            self.print(message)
        self._message = message

    def advance(self, progress: Progress | None, *, quietly: bool = False) -> None:
        if not progress or progress.step == self._step or not self._has_steps:
            return
        self._step = progress.step
        parts = [f"step {progress.step}" + (f"/{progress.total_steps}" if progress.total_steps else "")]
        if headline := results.headline(progress):
            parts.append(terminal.sanitize(headline))
        if progress.seconds_left:
            parts.append(f"{terminal.duration(progress.seconds_left)} left")
        self._bar.update(self._task, completed=progress.step, total=progress.total_steps, description="  ".join(parts))
        if not self._live and not quietly:
            self.print("  ".join(parts))

    def measured(self, evaluations: Sequence[Evaluated]) -> None:
        """Prints each new one once."""
        for line in (
            line for new in evaluations if new not in self._evaluations for line in results.evaluation_lines(new)
        ):
            self.print(line)
        self._evaluations = evaluations

    def sum_up(self, progress: Progress | None, evaluations: Sequence[Evaluated]) -> None:
        parts = results.reward_parts(progress)
        if progress and len(parts) > 1:
            self.print(f"Reward parts at step {progress.step}\n{terminal.table(list(parts.items()), '  ')}")
        if table := results.evaluation_table(evaluations):
            self.print(f"Evaluations\n{terminal.indented(table)}")


@contextmanager
def bytes_bar(total: int) -> Iterator[Callable[[int], None]]:
    """On a terminal only. Gives the function that advances it."""
    console = Console(stderr=True)
    kinds = rich.progress
    columns = (kinds.BarColumn(30), kinds.DownloadColumn(), kinds.TransferSpeedColumn(), kinds.TimeRemainingColumn())
    bar = kinds.Progress(*columns, console=console, transient=True, refresh_per_second=2)
    task = bar.add_task("", total=total)
    with bar if console.is_interactive else nullcontext():
        yield lambda count: bar.advance(task, count)
