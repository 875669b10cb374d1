"""Shows a run's progress: a bar on a terminal, and a line for each change elsewhere."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Self

import rich.progress
from rich.console import Console

from kubectl_nrl.output import results, terminal
from nrl_api.status import Evaluated, Progress


class ProgressView:
    """Shows the steps, messages and evaluations of a run. It is fed each new status, and prints what has changed."""

    def __init__(self, *, has_steps: bool = True) -> None:
        console = Console(markup=False, highlight=False, emoji=False)
        columns = (rich.progress.BarColumn(30), rich.progress.TextColumn("{task.description}", markup=False))
        self._bar = rich.progress.Progress(*columns, console=console, refresh_per_second=2)
        self._task = self._bar.add_task("", total=None)
        self._is_interactive = console.is_interactive
        self._last_message: str | None = None
        self._last_step: int | None = None
        self._has_steps = has_steps
        self._shown_evaluations: Sequence[Evaluated] = ()

    def __enter__(self) -> Self:
        if self._is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_interactive:
            self._bar.stop()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Hides the bar, so that it does not draw over what the user types."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def print(self, line: str) -> None:
        self._bar.console.out(terminal.sanitize(line))

    def show_message(self, message: str | None) -> None:
        """Prints each new message once, except those that only repeat the bar."""
        if message and message != self._last_message and not message.startswith(("Training: ", "Generating: ")):
            self.print(message)
        self._last_message = message

    def advance(self, progress: Progress | None, *, quietly: bool = False) -> None:
        """Moves the bar to a new step. Without a terminal it prints a line instead, unless `quietly`."""
        if not progress or progress.step == self._last_step or not self._has_steps:
            return
        self._last_step = progress.step
        parts = [f"step {progress.step}" + (f"/{progress.total_steps}" if progress.total_steps else "")]
        if headline := results.headline(progress):
            parts.append(terminal.sanitize(headline))
        if progress.seconds_left:
            parts.append(f"{terminal.duration(progress.seconds_left)} left")
        line = "  ".join(parts)
        self._bar.update(self._task, completed=progress.step, total=progress.total_steps, description=line)
        if not self._is_interactive and not quietly:
            self.print(line)

    def show_evaluations(self, evaluations: Sequence[Evaluated]) -> None:
        """Prints each new evaluation once."""
        for evaluation in evaluations:
            if evaluation not in self._shown_evaluations:
                for line in results.evaluation_lines(evaluation):
                    self.print(line)
        self._shown_evaluations = evaluations

    def show_summary(self, progress: Progress | None, evaluations: Sequence[Evaluated]) -> None:
        """Prints the last step's reward parts and the table of evaluations, as the run ends."""
        parts = results.reward_parts(progress)
        if progress and len(parts) > 1:
            self.print(f"Reward parts at step {progress.step}\n{terminal.table(list(parts.items()), '  ')}")
        if table := results.evaluation_table(evaluations):
            self.print(f"Evaluations\n{terminal.indented(table)}")


@contextmanager
def bytes_bar(total: int) -> Iterator[Callable[[int], None]]:
    """Shows a download's progress, on a terminal only. Yields the function that advances it by a count of bytes."""
    console = Console(stderr=True)
    columns = (
        rich.progress.BarColumn(30),
        rich.progress.DownloadColumn(),
        rich.progress.TransferSpeedColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    bar = rich.progress.Progress(*columns, console=console, transient=True, refresh_per_second=2)
    task = bar.add_task("", total=total)
    with bar if console.is_interactive else nullcontext():
        yield lambda count: bar.advance(task, count)
