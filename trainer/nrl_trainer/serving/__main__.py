"""`python -m nrl_trainer.serving REQUEST` serves or exports a checkpoint. `REQUEST` is a `ServingRequest` in JSON."""

import sys

import ray

from nrl_api import names
from nrl_api.errors import UserError
from nrl_api.protocol.serving import SERVING_REQUEST, ExportRequest
from nrl_api.storage import fs


def _carry_out(request_json: str) -> tuple[bool, str]:
    """Returns whether it worked, and what to say. Ray would bury a raised error in its own traceback."""
    from nrl_trainer.serving import export, probe, server

    fs.share_new_files_with_group()
    request = SERVING_REQUEST.validate_json(request_json)
    try:
        if isinstance(request, ExportRequest):
            return True, export.export(request)
        server.serve(request, probe.api_key())
    except (UserError, OSError) as error:
        return False, f"error: {error}"


def main(request_json: str) -> int:
    request = SERVING_REQUEST.validate_json(request_json)
    gpus = 0 if isinstance(request, ExportRequest) else request.gpus
    ray.init()
    task = ray.remote(_carry_out).options(
        num_cpus=0, num_gpus=gpus, resources={names.ray_resource("trainer"): 1}, max_retries=0
    )
    has_worked, message = ray.get(task.remote(request_json))
    print(message, flush=True)
    return 0 if has_worked else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
