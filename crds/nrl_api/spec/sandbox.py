"""`spec.sandbox`: the run's pool of sandboxes, in which code that a model wrote is run."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from nrl_api.schema import quantity
from nrl_api.schema.base import CelRule, FieldError
from nrl_api.schema.markers import Needs
from nrl_api.schema.string_types import Cores, ObjectName, Size, Text, TopFolder, Word
from nrl_api.spec.pods import Placement

WORKING_FOLDER = "/sandbox"
HOSTNAME = "sandbox"
_MEBIBYTE = 1 << 20
_SYSTEM_FOLDERS = ["/bin", "/dev", "/etc", "/lib", "/lib64", "/nrl-agent", "/opt", "/proc", "/sbin", "/sys", "/usr"]
_HIDES_THE_SYSTEM = "would hide files that a sandbox needs; choose another, such as /app"


class SandboxPoolSpec(Placement):
    """A pool of sandboxes, and the limits on what runs in each."""

    size: int = Field(
        default=8, ge=1, le=1024, description="The number of sandboxes. An episode or a reward waits for a free one."
    )
    image: Annotated[Word | None, Needs.CLUSTER] = Field(
        default=None, description="The sandboxes' image. Defaults to one with Python."
    )
    image_column: Text | None = Field(
        default=None, description="The column that names the image for a row. A row without one gets `image`."
    )
    cpu: Annotated[Cores | None, Needs.CLUSTER] = Field(
        default=None, description="The cores that each sandbox requests. Defaults to 250m."
    )
    memory: Size = Field(default="1Gi", description="The most memory that a sandbox's programs may use together.")
    disk: Size = Field(default="1Gi", description="The most that a sandbox's files may take together.")
    folders: list[TopFolder] | None = Field(
        default=None,
        max_length=8,
        description="More folders that begin empty and can be written to, such as `/app`. Each hides the image's own.",
    )
    max_processes: int = Field(
        default=128, ge=4, le=65536, description="The most processes and threads in a sandbox at a time."
    )
    max_output: Size = Field(
        default="1Mi", description="The most that is kept of a command's standard output, and of its standard error."
    )
    timeout_seconds: int = Field(
        default=60, ge=1, le=86400, description="Limits the time of a command that is given no time-out of its own."
    )
    runtime_class_name: Annotated[ObjectName | None, Needs.CLUSTER] = Field(
        default=None, description="The pods' RuntimeClass, such as that of gVisor or Kata."
    )
    allow_egress: bool = Field(
        default=False, description="Lets a sandbox open connections. Otherwise it has no network."
    )
    accept_unenforced_isolation: Annotated[bool | None, Needs.CLUSTER] = Field(
        default=None, description="If true, the run starts even if its cluster does not enforce NetworkPolicies."
    )

    rules = (
        CelRule(
            f"!has(self.folders) || !self.folders.exists(folder, folder in {_SYSTEM_FOLDERS})",
            f"a folder of the system {_HIDES_THE_SYSTEM}",
            "folders",
        ),
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        for folder in self.folders or ():
            if folder in _SYSTEM_FOLDERS:
                raise FieldError("folders", f"an empty {folder} {_HIDES_THE_SYSTEM}")
        return self

    @property
    def extra_folders(self) -> list[str]:
        """Those of `folders` that a sandbox would not have anyway."""
        return [folder for folder in dict.fromkeys(self.folders or ()) if folder not in (WORKING_FOLDER, "/tmp")]

    def agent_arguments(self) -> list[str]:
        """Returns the flags that give the sandbox's agent these limits."""
        return [
            f"--memory={quantity.in_bytes(self.memory)}",
            f"--disk={quantity.in_bytes(self.disk)}",
            f"--processes={self.max_processes}",
            f"--output={quantity.in_bytes(self.max_output)}",
            *(f"--folder={folder}" for folder in self.extra_folders),
        ]

    def container_memory_bytes(self) -> int:
        """Returns the memory limit that a sandbox's container needs, so that the agent acts before the kernel does.

        Above `memory` it holds the agent with a file that it reads, /dev/shm, the outputs of commands, and what
        programs can take between two of the agent's measurements.
        """
        memory = quantity.in_bytes(self.memory)
        return memory + max(memory // 4, 512 * _MEBIBYTE) + 8 * quantity.in_bytes(self.max_output)

    def volume_bytes(self) -> int:
        """Returns the `sizeLimit` that each emptyDir needs, so that the agent acts before the kubelet evicts the pod.

        The two volumes share `disk`, so it also serves as the pod's limit on ephemeral storage.
        """
        return 2 * quantity.in_bytes(self.disk) + 1024 * _MEBIBYTE
