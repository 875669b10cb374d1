"""Writes a preflight pod's result as its termination message, since that pod has no reporter sidecar."""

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


def write(job_config: JobConfig, channel: Channel, result: AttemptEnded, error: BaseException | None) -> None:
    """Writes the result for the operator, and a failure also to the attempt's log, since the pod is about to go."""
    mask = Mask.of_this_container()
    result = result.masked(mask)
    channel.result_file.write_bytes(compact(result, channel.summary()))
    if result.outcome == "Failed" and job_config.purpose == "preflight":
        lines = [f"The preflight failed: {problem}\n" for problem in result.problems or [result.message]]
        if error:
            lines += traceback.format_exception(error)
        with suppress(OSError):  # The storage may be the very thing that is wrong.
            log = AppendableFile(RunDirectory(job_config.run_directory).log(job_config.attempt))
            log.append(mask.text("".join(lines)).encode())
            log.publish()


def compact(result: AttemptEnded, summary_so_far: AttemptSummary) -> bytes:
    """Returns the message, with the longest texts shortened until it fits. The log has them in full."""
    limit = 1000
    while True:
        changes = {
            "message": one_line(result.message, limit),
            "problems": [one_line(problem, limit) for problem in result.problems[:MAX_PROBLEMS]],
            "last_lines": [] if result.problems else [line[: limit // 5] for line in result.last_lines],
        }
        summary = AttemptSummary(
            ended=result.model_copy(update=changes),
            commit=summary_so_far.commit,
            memory_estimate=summary_so_far.memory_estimate,
            disk_estimate=summary_so_far.disk_estimate,
            downloaded_at=summary_so_far.downloaded_at,
        )
        data = summary.model_dump_json(by_alias=True, exclude_defaults=True).encode()
        if len(data) <= _MAX_BYTES:
            return data
        limit = limit * 9 // 10
