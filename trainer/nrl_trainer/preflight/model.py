"""Reads as much of a model as can be read, and checks each part by itself."""

import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from nrl_api.errors import UserError
from nrl_api.spec.training import Model
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.status import MemoryEstimate
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data.chat import custom_template
from nrl_trainer.hub import quantized_weights
from nrl_trainer.hub.client import HubClient
from nrl_trainer.models.remote_code import ONLY_THE_POLICY, RemoteCodeNeededError
from nrl_trainer.preflight import gpu_memory, gpus, host_footprint, host_memory, parallelism
from nrl_trainer.preflight.findings import Findings
from nrl_trainer.preflight.model_shape import ModelShape

if TYPE_CHECKING:
    from nrl_trainer.models.pretrained import Pretrained

log = logging.getLogger(__name__)
_POLICY_FIELD = "spec.model.name"
_CRITIC_FIELD = "spec.algorithm.critic.model"
T = TypeVar("T")


class ModelChecks:
    """The checks of the policy or of the critic. Each public attribute is None until its check has passed."""

    def __init__(self, spec: TrainingSpec, findings: Findings, hub: HubClient, field: str = _POLICY_FIELD) -> None:
        self._spec = spec
        self._findings = findings
        self._hub = hub
        self._field = field
        self._is_policy = field == _POLICY_FIELD
        self._config: Any = None
        self._parallelism_fits = False  # Whether the model can be split as the spec says.
        self.tokenizer: Any = None
        self.declared_stop_tokens: list[int] = []
        self.context_length: int | None = None
        self.max_length: int | None = None
        self.model: Pretrained | None = None
        self.fingerprint: str | None = None  # Once the weights have been checked.
        self.remote_bytes = 0  # Of the weights that were checked without a download.

    @classmethod
    def for_critic(cls, spec: TrainingSpec, findings: Findings, hub: HubClient) -> "ModelChecks | None":
        """Returns the checks of the critic, with a spec that names it as the model, or None if it is the policy."""
        name = spec.algorithm.critic.model
        if not (spec.learns and name):
            return None
        critic = Model(name=name, revision=spec.algorithm.critic.revision, dtype=spec.model.dtype)
        # The critic reads the policy's tokens, so its own chat template need not take the run's settings.
        data = spec.data.model_copy(update={"system_prompt": None, "template_args": None})
        critic_spec = spec.model_copy(update={"model": critic, "data": data})
        return cls(critic_spec, findings, hub, _CRITIC_FIELD)

    def read(self, code_snapshot: CodeSnapshot) -> None:
        """Reads and checks the config and the tokenizer. It checks the weights only if they are in a local folder."""
        from nrl_trainer.models import pretrained

        spec = self._spec
        check = self._check
        path = check(lambda: pretrained.fetch(spec.model, self._hub, weights=False))
        if not path:
            return
        config = check(lambda: pretrained.read_config(spec.model, path))
        self._config = config
        if not Path(path, "config.json").is_file():
            return  # It is no model at all.
        tokenizer = check(lambda: pretrained.read_tokenizer(spec.model, path, self._hub))
        if tokenizer is not None:
            self.tokenizer = check(lambda: custom_template.with_custom_template(tokenizer, spec.model, code_snapshot))
            self.declared_stop_tokens = check(lambda: pretrained.declared_stop_tokens(path, config, tokenizer)) or []
        if config is None:
            return
        if spec.model.tokenizer and tokenizer is not None:
            check(lambda: pretrained.require_embeddings(tokenizer, config))
        problems = parallelism.model_problems(spec, config, with_engines=self._is_policy)
        if problems:
            self._findings.add(UserError(*problems))
        self._parallelism_fits = not problems
        if self._is_policy:
            check(lambda: _require_our_loader(spec, path))
        if spec.algorithm.trains_reward_model:
            check(lambda: _require_scoring_head(spec, config))
        self.context_length = pretrained.context_length(config)
        self.max_length = check(lambda: pretrained.max_sample_length(spec, config))
        if self.max_length and self.tokenizer is not None:
            self.model = check(lambda: _pretrained_model(spec, path, config, self.tokenizer))
        if Path(spec.model.name).is_dir():
            check(lambda: self._check_weights(path))

    def check_compatible_with(self, policy: "ModelChecks") -> None:
        """Checks that this critic can read every sample of the policy."""
        if not (self.model and policy.model):
            return
        if self.model.vocabulary_digest != policy.model.vocabulary_digest:
            self._findings.add(UserError(f"{self._field}: its tokenizer is not the policy's; name one of that family"))
        elif self.model.max_length < policy.model.max_length:
            problem = f"its {self.context_length} tokens of context are too few"
            self._findings.add(UserError(f"{self._field}: {problem}"))

    def require_hub_weights(self, *, download: bool) -> None:
        """Raises if the weights do not fit the config. Without `download`, it fetches only the bytes that it reads."""
        from nrl_trainer.models import pretrained

        self._check(lambda: self._check_weights(pretrained.fetch(self._spec.model, self._hub, weights=download)))
        self._findings.raise_if_any()

    def check_gpu_memory(self, critic: "ModelChecks | None", *, local: bool) -> None:
        """Checks that the run fits on its GPUs, which for a local run are this machine's."""
        cluster = self._spec.cluster
        check = self._findings.check
        local_gpu = check("spec.cluster", lambda: gpus.of_this_machine(cluster)) if local else None
        gpu_by_role = {role: local_gpu if local else gpus.of_pods(pods) for role, pods in cluster.workers.items()}

        def estimate() -> None:
            shape = replace(self._shape, critic=critic._shape if critic else None)
            gpu_memory.require_fit(self._spec, self._config, shape, gpu_by_role)

        if self._parallelism_fits and (not critic or critic._parallelism_fits):
            check("the estimate of GPU memory", estimate)

    def check_host_memory(
        self, critic: "ModelChecks | None", auxiliary_parameters: Mapping[str, int], *, local: bool
    ) -> MemoryEstimate | None:
        """Returns what the pods should request, or None if the models could not be read or a pod is too small."""

        def estimate() -> MemoryEstimate:
            shape = replace(self._shape, critic=critic._shape if critic else None)
            needs = host_footprint.pod_needs(self._spec, shape, auxiliary_parameters)
            if local:
                host_memory.compare_with_this_machine(self._spec, needs)
            else:
                host_memory.require_fit(self._spec, needs)
            return host_memory.requests(needs)

        models = [self, critic] if critic else [self]
        if not all(checks.model and checks._parallelism_fits for checks in models):
            return None
        return self._findings.check("the estimate of host memory", estimate)

    def check_alternatives(self, critic: "ModelChecks | None", auxiliary_parameters: Mapping[str, int]) -> None:
        """Checks that the models can be split over, and fit into, each of `cluster.trainer.alternatives`."""
        if not all(checks.model and checks._parallelism_fits for checks in (self, critic) if checks):
            return
        for index in range(len(self._spec.cluster.trainer.alternatives or ())):
            field = f"spec.cluster.trainer.alternatives[{index}]"
            spec = self._spec.with_alternative(index)
            log.info("Checking %s", field)
            self._findings.check(field, partial(self._require_fit, spec, field, critic, auxiliary_parameters))

    def _require_fit(
        self, spec: TrainingSpec, field: str, critic: "ModelChecks | None", auxiliary_parameters: Mapping[str, int]
    ) -> None:
        shape = replace(self._shape, critic=critic._shape if critic else None)
        try:
            if problems := parallelism.model_problems(spec, self._config, with_engines=True):
                raise UserError(*problems)
            gpu_by_role = {role: gpus.of_pods(pods) for role, pods in spec.cluster.workers.items()}
            gpu_memory.require_fit(spec, self._config, shape, gpu_by_role)
            host_memory.require_fit(spec, host_footprint.pod_needs(spec, shape, auxiliary_parameters))
        except UserError as error:
            raise UserError(*(f"{field}: with it, {problem}" for problem in error.problems)) from None

    def _check(self, run: Callable[[], T]) -> T | None:
        """Runs a check. The errors of the critic's name its fields in place of the policy's."""

        def run_relabeling_errors() -> T:
            try:
                return run()
            except UserError as error:
                if self._is_policy:
                    raise
                if isinstance(error, RemoteCodeNeededError):
                    raise UserError(f"{_CRITIC_FIELD}: {self._spec.model.name} {ONLY_THE_POLICY}") from None
                lines = (
                    line.replace(_POLICY_FIELD, _CRITIC_FIELD).replace("spec.model.", "spec.algorithm.critic.")
                    for line in error.problems
                )
                raise UserError(*lines) from error.__cause__

        return self._findings.check(self._field, run_relabeling_errors)

    @cached_property
    def _shape(self) -> ModelShape:
        from nrl_trainer.models import pretrained

        return ModelShape.of(
            pretrained.build_meta_model(self._config), self.max_length or self._spec.data.max_prompt_tokens
        )

    def _check_weights(self, path: str) -> None:
        from nrl_trainer.hub import remote_weights, weight_files
        from nrl_trainer.models import pretrained

        folder = Path(path)
        remote = remote_weights.undownloaded_files(self._spec.model, self._hub, folder)
        with nullcontext(weight_files.headers(folder, remote)) if remote else weight_files.opened(folder) as weights:
            with_head = self._is_policy and not self._spec.algorithm.trains_reward_model
            pretrained.require_weights(self._spec, self._config, weights, with_head=with_head)
        self.fingerprint = self.model.fingerprint(remote) if self.model else None
        self.remote_bytes = sum(file.size for file in remote.values())


def _require_our_loader(spec: TrainingSpec, path: str) -> None:
    """Raises if `engineArgs` names a loader for a quantized model, whose weights vLLM must get from ours."""
    load_format = (spec.rollout.engine_args or {}).get("load_format", "auto")
    if load_format != "auto" and quantized_weights.settings_of(Path(path)):
        raise UserError("spec.rollout.engineArgs.load_format: nrl reads a quantized model's weights itself; remove it")


def _require_scoring_head(spec: TrainingSpec, config: Any) -> None:
    from nrl_trainer.models import reward_models

    if obstacle := reward_models.obstacle(config):
        problem = f"{spec.model.name} cannot become a reward model: {obstacle}"
        raise UserError(f"spec.model.name: {problem}; choose another model")


def _pretrained_model(spec: TrainingSpec, path: str, config: Any, tokenizer: Any) -> "Pretrained":
    """Returns the model in `path`, with the stop tokens and the length limit that this run gives it."""
    from nrl_trainer.data.chat.renderer import ChatRenderer
    from nrl_trainer.models import pretrained

    chat = ChatRenderer(spec.data, tokenizer, pretrained.declared_stop_tokens(path, config, tokenizer))
    max_length = pretrained.max_sample_length(spec, config)
    return pretrained.Pretrained(
        path, tokenizer, chat.stop_tokens.ids, max_length, spec.model, spec.algorithm.trains_reward_model
    )
