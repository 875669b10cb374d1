"""The job config, which tells a trainer process about one attempt at one run."""

from pathlib import Path
from typing import Literal

from pydantic import field_serializer

from nrl_api import __version__
from nrl_api.redaction.secret_names import without_secrets
from nrl_api.schema.base import Json, Record
from nrl_api.spec.root import Spec
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage.records import DEFAULTS_VERSION, FORMAT_VERSION, RunRecord

# Arguments to Python. -P keeps the working folder, which holds the user's files, from hiding a library.
TRAINER_COMMAND = ("-u", "-P", "-Xutf8", "-m", "nrl_trainer")

# For every process of a run, unless the user sets them.
TRAINER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "RAY_COLOR_PREFIX": "0",
    # By default glibc returns each large tensor to the kernel, and pays for the page faults again in the next pass.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
}

# A preflight only checks the inputs, and "image" only the image. A rehearsal trains a miniature of the run on CPUs.
Purpose = Literal["training", "preflight", "image", "rehearsal"]


class JobConfig(Record):
    """All that an attempt needs to know. The operator, or a local launch, writes it."""

    name: str
    uid: str | None = None  # A local run has none.
    cluster_id: str | None = None
    attempt: int
    spec: Spec
    run_directory: str
    channel: str  # The folder of the attempt's `Channel`.
    door: str  # The path of `pod_folder`, under the key that pods of every release read.
    local: bool = False
    purpose: Purpose = "training"

    @property
    def pod_folder(self) -> Path:
        """The folder that each pod has for the preStop lock, the user's code and the debugger's sockets."""
        return Path(self.door)

    @field_serializer("spec")
    def _without_defaults(self, spec: Spec) -> Json:
        """Leaves out defaults, since after an upgrade of the operator a live run's pods may not know every field."""
        return spec.without_defaults()

    def dumps(self) -> str:
        return self.model_dump_json(by_alias=True, exclude_none=True)

    def record(self, versions: dict[str, str], fingerprints: dict[str, str]) -> RunRecord:
        """Returns the run's `run.yaml`, without secrets."""
        return RunRecord(
            format_version=FORMAT_VERSION,
            defaults_version=DEFAULTS_VERSION,
            name=self.name,
            uid=self.uid,
            cluster_id=self.cluster_id,
            spec=without_secrets(self.spec.document()),
            versions={"nrl": __version__} | versions,
            fingerprints=fingerprints,
        )


class TrainingJobConfig(JobConfig):
    """The job config of a run of our trainer."""

    spec: TrainingSpec
