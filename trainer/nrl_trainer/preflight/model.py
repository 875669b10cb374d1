"""Reads as much of a model as can be read, and checks each part by itself."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from nrl_api.errors import UserError
from nrl_api.spec.root import TrainingSpec
from nrl_api.status import MemoryEstimate
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data.chat import custom_template
from nrl_trainer.hub.client import HubClient
from nrl_trainer.preflight import gpu_memory, gpus, host_footprint, host_memory, parallelism
from nrl_trainer.preflight.findings import Findings
from nrl_trainer.preflight.gpu_footprint import ModelShape

if TYPE_CHECKING:
    from nrl_trainer.models.pretrained import Pretrained

_NAME = "spec.model.name"
_CRITIC = "spec.algorithm.critic.model"
T = TypeVar("T")


class ModelChecks:
    """A part is None until it has passed."""

    def __init__(self, spec: TrainingSpec, findings: Findings, client: HubClient, field: str = _NAME) -> None:
        self._spec = spec
        self._findings = findings
        self._client = client
        self._field = field
        self._config: Any = None
        self._splits = False  # Whether the layout fits the model.
        self.tokenizer: Any = None
        self.declared_stop_tokens: list[int] = []
        self.context: int | None = None
        self.length: int | None = None
        self.model: Pretrained | None = None
        self.fingerprint: str | None = None  # Once the weights have been checked.
        self.remote_bytes = 0  # Of the weights that were checked without a download.

    @classmethod
    def of_the_critic(cls, spec: TrainingSpec, findings: Findings, client: HubClient) -> "ModelChecks | None":
        """If it is another model than the policy."""
        if not (spec.learns and (name := spec.algorithm.critic.model)):
            return None
        changes = {"name": name, "revision": spec.algorithm.critic.revision, "lora": None, "chat_template": None}
        # The critic reads the policy's tokens, so its own chat template need not take the run's settings.
        data = spec.data.model_copy(update={"system_prompt": None, "template_args": None})
        as_the_policy = spec.model_copy(update={"model": spec.model.model_copy(update=changes), "data": data})
        return cls(as_the_policy, findings, client, _CRITIC)

    def read(self, frozen: CodeSnapshot) -> None:
        """Downloads no weights, which can take an hour to come. Those of a folder are there to be checked."""
        from nrl_trainer.models import pretrained

        spec = self._spec
        check = self._check
        if not (path := check(lambda: pretrained.fetch(spec.model, self._client, weights=False))):
            return
        self._config = config = check(lambda: pretrained.read_config(spec.model, path))
        if not Path(path, "config.json").is_file():
            return  # It is no model at all.
        if (tokenizer := check(lambda: pretrained.read_tokenizer(spec.model, path))) is not None:
            self.tokenizer = check(lambda: custom_template.with_custom_template(tokenizer, spec.model, frozen))
            self.declared_stop_tokens = check(lambda: pretrained.declared_stop_tokens(path, config, tokenizer)) or []
        if config is None:
            return
        if problems := parallelism.model_problems(spec, config, with_engines=self._field == _NAME):
            self._findings.add(UserError(*problems))
        self._splits = not problems
        self.context = pretrained.context_length(config)
        self.length = check(lambda: pretrained.max_sample_length(spec, config))
        if self.length and self.tokenizer is not None:
            self.model = check(lambda: _pretrained_model(spec, path, config, self.tokenizer))
        if Path(spec.model.name).is_dir():
            check(lambda: self._check_weights(path))

    def require_the_tokens_of(self, policy: "ModelChecks") -> None:
        if not (self.model and policy.model):
            return
        if self.model.vocabulary_digest != policy.model.vocabulary_digest:
            self._findings.add(UserError(f"{self._field}: its tokenizer is not the policy's; name one of that family"))
        elif self.model.max_length < policy.model.max_length:
            self._findings.add(UserError(f"{self._field}: its {self.context} tokens of context are too few"))

    def check_hub_weights(self, *, download: bool) -> None:
        """Without a `download`, the hub is asked for just the parts of the files that the checks read."""
        from nrl_trainer.models import pretrained

        self._check(lambda: self._check_weights(pretrained.fetch(self._spec.model, self._client, weights=download)))
        self._findings.raise_if_any()

    def estimate_memory(self, critic: "ModelChecks | None", *, local: bool) -> None:
        cluster = self._spec.cluster
        check = self._findings.check
        here = check("spec.cluster", lambda: gpus.of_this_machine(cluster)) if local else None
        sizes = {role: here if local else gpus.of_pods(pods) for role, pods in cluster.workers.items()}

        def estimate() -> None:
            shape = replace(self._shape, critic=critic._shape if critic else None)
            gpu_memory.require_fit(self._spec, self._config, shape, sizes)

        if self._splits and (not critic or critic._splits):
            check("the estimate of GPU memory", estimate)

    def estimate_host_memory(
        self, critic: "ModelChecks | None", auxiliary_parameters: Mapping[str, int], *, local: bool
    ) -> MemoryEstimate | None:
        """None if the models could not be read, or a pod is too small."""

        def estimate() -> MemoryEstimate:
            shape = replace(self._shape, critic=critic._shape if critic else None)
            needs = host_footprint.pods(self._spec, shape, auxiliary_parameters)
            if local:
                host_memory.compare_with_this_machine(self._spec, needs)
            else:
                host_memory.require_fit(self._spec, needs)
            return host_memory.requests(needs)

        if not (self.model and self._splits and (not critic or (critic.model and critic._splits))):
            return None
        return self._findings.check("the estimate of host memory", estimate)

    def _check(self, run: Callable[[], T]) -> T | None:
        def under_its_own_name() -> T:
            try:
                return run()
            except UserError as error:
                if self._field == _NAME:
                    raise
                lines = (
                    line.replace(_NAME, _CRITIC).replace("spec.model.", "spec.algorithm.critic.")
                    for line in error.problems
                )
                raise UserError(*lines) from error.__cause__

        return self._findings.check(self._field, under_its_own_name)

    @cached_property
    def _shape(self) -> ModelShape:
        from nrl_trainer.models import pretrained

        return ModelShape.of(
            pretrained.build_meta_model(self._config), self.length or self._spec.data.max_prompt_tokens
        )

    def _check_weights(self, path: str) -> None:
        from nrl_trainer.hub import remote_weights, weight_files
        from nrl_trainer.models import pretrained

        folder = Path(path)
        remote = remote_weights.undownloaded_files(self._spec.model, self._client, folder)
        with nullcontext(weight_files.headers(folder, remote)) if remote else weight_files.opened(folder) as weights:
            pretrained.require_weights(self._spec, self._config, weights, with_head=self._field == _NAME)
        self.fingerprint = self.model.fingerprint(remote) if self.model else None
        self.remote_bytes = sum(file.size for file in remote.values())


def _pretrained_model(spec: TrainingSpec, path: str, config: Any, tokenizer: Any) -> "Pretrained":
    """The model in `path`, with the stop tokens and the length limit that this run gives it."""
    from nrl_trainer.data.chat.renderer import ChatRenderer
    from nrl_trainer.models import pretrained

    chat = ChatRenderer(spec.data, tokenizer, pretrained.declared_stop_tokens(path, config, tokenizer))
    max_length = pretrained.max_sample_length(spec, config)
    return pretrained.Pretrained(path, tokenizer, chat.stop_tokens.ids, max_length, spec.model)
