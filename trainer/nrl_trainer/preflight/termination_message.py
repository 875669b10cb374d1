"""What a preflight pod leaves behind. It has no reporter beside it, and is about to go."""

import traceback
from contextlib import suppress

from nrl_api.errors import one_line
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AttemptEnded, AttemptSummary
from nrl_api.protocol.job_config import JobConfig
from nrl_api.redaction.masking import Mask
from nrl_api.status import MAX_PROBLEMS
from nrl_api.storage.appendable_file import AppendableFile
from nrl_api.storage.run_directory import RunDirectory

_MAX_BYTES = 4096  # The kubelet reads no more of a termination message.


def write(assignment: JobConfig, channel: Channel, ending: AttemptEnded, error: BaseException | None) -> None:
    mask = Mask.of_this_container()
    ending = ending.masked(mask)
    channel.result_file.write_bytes(compact(ending, channel.summary()))
    if ending.outcome == "Failed" and assignment.purpose == "preflight":
        lines = [f"The preflight failed: {problem}\n" for problem in ending.problems or [ending.message]]
        with suppress(OSError):  # The storage may be the very thing that is wrong.
            log = AppendableFile(RunDirectory(assignment.run_directory).log(assignment.attempt))
            text = "".join([*lines, *(traceback.format_exception(error) if error else [])])
            log.append(mask.text(text).encode())
            log.publish()


def compact(ending: AttemptEnded, known: AttemptSummary) -> bytes:
    """Cuts the longest texts until all fit. The log has them whole."""
    limit = 1000
    while True:
        changes = {
            "message": one_line(ending.message, limit),
            "problems": [one_line(problem, limit) for problem in ending.problems[:MAX_PROBLEMS]],
            "last_lines": [] if ending.problems else [line[: limit // 5] for line in ending.last_lines],
        }
        summary = AttemptSummary(
            ended=ending.model_copy(update=changes),
            commit=known.commit,
            memory_estimate=known.memory_estimate,
            disk_estimate=known.disk_estimate,
            downloaded_at=known.downloaded_at,
        )
        data = summary.model_dump_json(by_alias=True, exclude_defaults=True).encode()
        if len(data) <= _MAX_BYTES:
            return data
        limit = limit * 9 // 10
