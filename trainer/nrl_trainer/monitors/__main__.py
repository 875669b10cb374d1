"""`python -m nrl_trainer.monitors NAME SCRATCH` serves one monitor for a `MonitorClient`.

Each line on stdin is a request: `open`, `send` or `close`. Its response on stdout is null, or an error's text.
"""

import json
import os
import queue
import shutil
import signal
import sys
import threading
from pathlib import Path

from nrl_api.errors import UserError, one_line
from nrl_api.schema.base import Json
from nrl_trainer.monitors.protocol import MetricsPoint, Monitor, MonitoredRun
from nrl_trainer.monitors.run_identity import without_secrets


def _open_monitor(name: str, run_info: MonitoredRun, scratch: Path) -> Monitor:
    if name == "tensorboard":
        from nrl_trainer.monitors.tensorboard_monitor import TensorBoardMonitor

        return TensorBoardMonitor(run_info)
    if name == "wandb":
        from nrl_trainer.monitors.wandb_monitor import WandbMonitor

        return WandbMonitor(run_info, scratch)
    from nrl_trainer.monitors.mlflow_monitor import MLflowMonitor

    return MLflowMonitor(run_info)


def _read_requests(requests: "queue.SimpleQueue[Json]", scratch: Path) -> None:
    """Reads stdin. It runs in a thread, so that this process ends with the trainer even while a library hangs."""
    try:
        for line in sys.stdin.buffer:
            requests.put(json.loads(line))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)


def main(name: str, scratch: Path) -> None:
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The libraries print.
    requests: queue.SimpleQueue[Json] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests, scratch), daemon=True).start()
    monitor: Monitor
    while True:
        error_text = None
        try:
            match requests.get():
                case {"open": run_info}:
                    monitor = _open_monitor(name, MonitoredRun(**run_info), scratch)
                case {"send": points}:
                    monitor.send([MetricsPoint(**point) for point in points])
                case {"close": outcome}:
                    monitor.close(outcome)
        except Exception as error:  # noqa: BLE001 - whatever a library raises becomes the run's warning
            text = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            error_text = one_line(without_secrets(text), 300)
        print(json.dumps(error_text), file=responses, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
