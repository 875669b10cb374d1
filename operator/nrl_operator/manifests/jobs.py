"""An attempt as a Ray job. Nothing of it is in the pods' templates, so the next run can use the same pods."""

from nrl_api.protocol.job_config import TRAINER_COMMAND, JobConfig, Purpose
from nrl_api.spec.pods import CONTROL_PATH
from nrl_api.spec.recovery import Resume
from nrl_api.spec.root import Spec
from nrl_operator.manifests.inputs import Owner

CHANNELS = f"{CONTROL_PATH}/channel"  # It has a folder for each job, which the job shares with the reporter.
# Its volume also holds the debugger's sockets and the unpacked code.
PRESTOP_LOCK_FOLDER = f"{CONTROL_PATH}/door"
JOB_CONFIG_FILE = "assignment.json"  # In the job's channel.


def job_id(owner: Owner, attempt: int) -> str:
    return f"{owner.uid[:8]}-attempt-{attempt}"


def attempt_of(job: str) -> int:
    """Returns the number of the attempt that has that job id."""
    return int(job.rpartition("-")[2])


def job_config(
    owner: Owner, spec: Spec, attempt: int, purpose: Purpose = "training", cluster_id: str | None = None
) -> JobConfig:
    """Returns what the trainer, the preflight or the runner of a user's program is told."""
    return JobConfig(
        name=owner.name,
        uid=owner.uid,
        cluster_id=cluster_id,
        attempt=attempt,
        spec=_without_pod_settings(spec),
        run_directory=owner.run_directory(spec.storage),
        channel=f"{CHANNELS}/{job_id(owner, attempt)}" if purpose == "training" else CHANNELS,
        door=PRESTOP_LOCK_FOLDER,
        purpose=purpose,
    )


def command(config: JobConfig) -> list[str]:
    """Returns the job's entrypoint: our trainer, or the runner of the user's program."""
    if config.spec.entrypoint:
        return ["python", *runner_arguments(config)]
    return ["python", *TRAINER_COMMAND, f"{config.channel}/{JOB_CONFIG_FILE}"]


def runner_arguments(config: JobConfig) -> list[str]:
    """Returns the arguments to Python that start the runner of a user's program.

    The runner's folder has a copy of our own code, since the image need not.
    """
    return ["-u", f"{config.channel}/runner", f"{config.channel}/plan.json"]


def _without_pod_settings(spec: Spec) -> Spec:
    """Drops fields that only the operator reads. An image that predates them would refuse them, even from a profile."""
    services = spec.services and [service.model_copy(update={"allow_egress": False}) for service in spec.services]
    rewind = spec.resume.rewind if spec.resume else None
    resume = Resume(rewind=rewind) if rewind else None
    return spec.model_copy(update={"fs_group": None, "services": services, "sweep": None, "resume": resume})
