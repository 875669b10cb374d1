"""Takes sandboxes from the run's pool for rewards. The public methods are those of the documented `sandbox`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from nrl_api.spec.sandbox import SandboxPoolSpec
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.rewards.protocol import RewardInput, RewardResources
from nrl_trainer.sandboxes.protocol import CommandResult, Sandbox
from nrl_trainer.sandboxes.row_image import row_image


class RewardSandbox:
    """A leased sandbox. It remembers being lost, so that a reward which swallows the fault is replayed all the same."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._fault: InfrastructureFault | None = None

    @classmethod
    def acquire(cls, resources: RewardResources, settings: SandboxPoolSpec, scored: RewardInput) -> "RewardSandbox":
        """Waits for a clean sandbox, which has the image that the completion's row names."""
        assert resources.sandboxes, "a run with sandbox settings has a pool"
        return cls(resources.sandboxes.acquire(row_image(settings, scored.columns)))

    def __enter__(self) -> "RewardSandbox":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        fault = self._fault  # Closing gives a fault to any call that is still under way, which is no loss.
        self._sandbox.close()
        if fault and (error is None or isinstance(error, Exception)):
            raise fault

    def run(
        self,
        command: str | Sequence[str],
        stdin: str | bytes | None = None,
        timeout: float | None = None,
        *,
        env: Mapping[str, str] | None = None,
    ) -> CommandResult:
        with self._remembering_fault():
            return self._sandbox.run(command, stdin, timeout, env=env)

    def write(self, path: str, data: str | bytes) -> None:
        with self._remembering_fault():
            self._sandbox.write(path, data)

    def read(self, path: str) -> str:
        with self._remembering_fault():
            return self._sandbox.read(path)

    def read_bytes(self, path: str) -> bytes:
        with self._remembering_fault():
            return self._sandbox.read_bytes(path)

    @contextmanager
    def _remembering_fault(self) -> Iterator[None]:
        try:
            yield
        except InfrastructureFault as fault:
            self._fault = fault
            raise
