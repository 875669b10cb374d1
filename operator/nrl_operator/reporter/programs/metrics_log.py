"""A program's steps, in its run directory's `metrics.jsonl`. To take the same reports again changes nothing."""

from nrl_api.protocol.progress import curve, progress_of
from nrl_api.status import Progress
from nrl_api.storage.appendable_file import AppendableFile
from nrl_api.storage.run_directory import Row, RunDirectory, as_lines, rows_of
from nrl_operator.reporter.programs.history import StepBucket, StepHistory, curve_means, seconds_until
from nrl_operator.reporter.programs.reports import ProgressReport

_MAX_UNWRITTEN = 1000
_RECENT_STEPS = 10


class MetricsLog:
    """Buffers a program's steps and writes them. A step that is reported again replaces it and all later ones."""

    def __init__(self, directory: RunDirectory) -> None:
        self._file = AppendableFile(directory.metrics_file)
        self._written: StepHistory | None = None  # Until the file has been read.
        self._unwritten: list[Row] = []
        self._keep_until: int | None = None  # The file's steps after this one are void.
        self._last_report: ProgressReport | None = None
        self._total_steps: int | None = None

    @property
    def is_full(self) -> bool:
        """Whether it must write before it takes more reports."""
        return len(self._unwritten) >= _MAX_UNWRITTEN

    @property
    def step(self) -> int:
        """The step that was reported last."""
        return self._last_report.step if self._last_report else 0

    def add(self, report: ProgressReport) -> None:
        self._total_steps = report.total_steps or self._total_steps
        if report.checkpoint and report.metrics is None:  # It may be written in the background, of an earlier step.
            return
        step_before = max(0, report.step - 1)
        self._keep_until = step_before if self._keep_until is None else min(step_before, self._keep_until)
        while self._unwritten and self._unwritten[-1]["step"] > step_before:
            self._unwritten.pop()
        if report.step:
            self._unwritten.append({**(report.metrics or {}), "step": report.step})
        self._last_report = report

    def load(self) -> StepHistory:
        """Reads the steps of earlier attempts, unless it has them already."""
        if self._written is None:
            self._file.prepare_to_write()
            history = StepHistory()
            self._read_into(history)
            self._written = history
        return self._written

    def write(self) -> None:
        """Writes the buffered steps. If that fails, they stay for the next call."""
        if self._keep_until is None:
            return
        self._file.prepare_to_write()
        size = self._file.size()
        if self._written and size < self._written.size:  # The program has overwritten or removed the file.
            self._written = None
        # If the next read fails, it lacks steps and must be loaded anew.
        written = self.load()
        self._written = None
        if written.drop_after(self._keep_until):
            self._read_into(written, self._keep_until)
        self._written = written
        if size > written.size:
            self._file.truncate(written.size)
        if lines := [as_lines([row]) for row in self._unwritten]:
            self._file.append(b"".join(lines))
            self._file.flush()
        for row, line in zip(self._unwritten, lines, strict=True):
            written.add(row, len(line))
        self._unwritten = []
        self._keep_until = None

    def progress(self) -> Progress | None:
        """Returns what the status says of the steps, written or not."""
        last = self._last_report
        if not last:
            return None
        buckets = self._buckets()
        recent = [bucket.means() for bucket in buckets[-_RECENT_STEPS:-1]]
        rows = [*recent, last.metrics or {}] if last.step else []
        progress = progress_of(last.step, self._total_steps, rows, seconds_until(buckets, last.step))
        rewards = curve_means(buckets, "reward")
        losses = [] if rewards else curve_means(buckets, "loss")
        return progress.model_copy(update={"curve": curve(rewards or losses), "curve_of": "loss" if losses else None})

    def seconds_until(self, step: int) -> float:
        """Returns the time of all steps up to that one."""
        return seconds_until(self._buckets(), step)

    def _buckets(self) -> list[StepBucket]:
        written = self._written.buckets if self._written else []
        if self._keep_until is not None:
            written = [bucket for bucket in written if bucket.last_step <= self._keep_until]
        return [*written, *(StepBucket.of(row, 0) for row in self._unwritten)]

    def _read_into(self, history: StepHistory, last_step: float = float("inf")) -> None:
        for end, row in rows_of(self._file, history.size):
            if row["step"] > last_step:
                break
            history.add(row, end - history.size)
