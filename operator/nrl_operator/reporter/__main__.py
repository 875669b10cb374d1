"""`python -m nrl_operator.reporter FILE`, where FILE is the trainer's assignment."""

import os
import sys
from pathlib import Path

from aiohttp import web

from nrl_api.assignment import Assignment
from nrl_api.channel import Channel
from nrl_api.pods import RAY_PATH
from nrl_api.run_directory import RunDirectory
from nrl_operator.manifests.pods import REPORTER_PORT, job_id
from nrl_operator.reporter.log_copy import LogCopy
from nrl_operator.reporter.server import application


def main() -> None:
    assignment = Assignment.model_validate_json(Path(sys.argv[1]).read_bytes())
    source = Path(RAY_PATH, "session_latest", "logs", f"job-driver-{job_id(assignment.attempt)}.log")
    log = LogCopy(source, RunDirectory(Path(assignment.run_directory)).log(assignment.attempt), sys.stdout.buffer)
    app = application(Channel(Path(assignment.channel)), log, os.environ["RAY_AUTH_TOKEN"])
    web.run_app(app, port=REPORTER_PORT, access_log=None, print=None, shutdown_timeout=2)


if __name__ == "__main__":
    main()
