"""Reads as much of a model as can be read, and checks each part by itself."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from nrl_api.errors import UserError
from nrl_api.spec import TrainingSpec
from nrl_trainer import layout
from nrl_trainer.preflight import gpus, memory
from nrl_trainer.preflight.findings import Findings
from nrl_trainer.preflight.footprint import Shape

if TYPE_CHECKING:
    from nrl_trainer.pretrained import Pretrained

_NAME = "spec.model.name"


class ModelParts:
    """A part is None until it has passed."""

    def __init__(self, spec: TrainingSpec, findings: Findings) -> None:
        self._spec, self._findings = spec, findings
        self._config: Any = None
        self._splits = False  # Whether the layout fits the model.
        self.tokenizer: Any = None
        self.length: int | None = None
        self.model: Pretrained | None = None
        self.fingerprint: str | None = None  # Needs the weights.

    def read(self, commit: str | None) -> None:
        """Downloads no weights, which can take an hour to come. Those of a folder are there to be checked."""
        from nrl_trainer import pretrained

        spec, check = self._spec, self._findings.check
        if not (path := check(_NAME, lambda: pretrained.fetch(spec.model, commit, weights=False))):
            return
        self._config = config = check(_NAME, lambda: pretrained.read_config(spec.model, path))
        if not Path(path, "config.json").is_file():
            return  # It is no model at all.
        self.tokenizer = check(_NAME, lambda: pretrained.read_tokenizer(spec.model, path))
        if config is None:
            return
        if problems := layout.model_problems(spec, config):
            self._findings.add(UserError(*problems))
        self._splits = not problems
        self.length = check(_NAME, lambda: pretrained.longest_sample(spec, config))
        if self.length and self.tokenizer is not None:
            self.model = check(_NAME, lambda: pretrained.Pretrained.of(spec, path, config, self.tokenizer))
        if Path(spec.model.name).is_dir():
            check(_NAME, lambda: self._check_weights(path))

    def download(self) -> None:
        """The commit whose config was checked, also if the branch has moved since."""
        from nrl_trainer import pretrained

        assert self.model, "the other parts come first"
        self._check_weights(pretrained.fetch(self._spec.model, self.model.commit, weights=True))

    def estimate_memory(self, *, local: bool) -> None:
        cluster, check = self._spec.cluster, self._findings.check
        here = check("spec.cluster", lambda: gpus.of_this_machine(cluster)) if local else None
        sizes = {role: here if local else gpus.of_pods(pods) for role, pods in cluster.workers.items()}
        if self._splits:
            check(
                "the estimate of GPU memory", lambda: memory.require_fit(self._spec, self._config, self._shape(), sizes)
            )

    def _shape(self) -> Shape:
        from nrl_trainer import pretrained

        return Shape.of(pretrained.skeleton(self._config), self.length or self._spec.data.max_prompt_tokens)

    def _check_weights(self, path: str) -> None:
        from nrl_trainer import pretrained

        pretrained.require_weights(self._spec, self._config, Path(path))
        self.fingerprint = self.model.fingerprint() if self.model else None
