"""`python -m bench.gpu.part FILE` is a part's process. FILE says what to call, and the outcome is written beside it."""

import faulthandler
import importlib
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from bench.gpu.errors import CheckFailedError


def outcome_file(request_file: Path) -> Path:
    return request_file.with_suffix(".outcome.json")


def _measure(request: dict[str, Any]) -> str:
    try:
        measure = importlib.import_module(request["module"]).measure
        return json.dumps({"figures": measure(Path(request["folder"]), tiny=request["tiny"], **request["options"])})
    except CheckFailedError as failure:
        return json.dumps({"figures": failure.metrics, "error": str(failure)})
    except Exception as error:  # noqa: BLE001 - it is the part's outcome
        return json.dumps({"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()})


if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR1)
    request_file = Path(sys.argv[1])
    outcome_file(request_file).write_text(_measure(json.loads(request_file.read_text())))
    os._exit(0)  # Taking down CUDA and NCCL in order costs seconds, and can hang after a failure.
