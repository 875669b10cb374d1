"""Loads the rewards, and checks them against the data and their auxiliary models."""

import hashlib
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from nrl_api.errors import UserError, one_line
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer import user_code
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data.table import Table
from nrl_trainer.hub.client import HubClient
from nrl_trainer.preflight import auxiliary
from nrl_trainer.preflight.findings import Findings
from nrl_trainer.preflight.image import ImageChecks
from nrl_trainer.preflight.libraries import VLLM
from nrl_trainer.rewards.auxiliary import AuxiliaryModelInfo, AuxiliarySettings
from nrl_trainer.rewards.built_in import ANSWER_REWARDS
from nrl_trainer.rewards.code.reward import CodeReward
from nrl_trainer.rewards.functions import FunctionReward
from nrl_trainer.rewards.judge import JudgeReward
from nrl_trainer.rewards.pass_criterion import PassCriterion, require_known_label
from nrl_trainer.rewards.protocol import RewardFn
from nrl_trainer.rewards.reward_set import CodePaths, RewardSet, load_reward, reward_list_field
from nrl_trainer.rewards.scorer import Scorer
from nrl_trainer.user_code import UserImportError

if TYPE_CHECKING:
    from nrl_trainer.models.pretrained import Pretrained

# Every attempt reads them. A later row without an answer is a counted error of its step.
_MAX_ROWS_CHECKED = 20_000


class RewardChecks:
    """Loads each reward by itself, so that one that fails does not keep the others from being checked."""

    def __init__(self, spec: TrainingSpec, code_snapshot: CodeSnapshot, image: ImageChecks, findings: Findings) -> None:
        project = (code_snapshot.project or Path()).absolute()
        self._spec = spec
        self._code_snapshot = code_snapshot
        self._image = image
        self._findings = findings
        self._paths = CodePaths(project, (code_snapshot.workdir or project).absolute())
        self._auxiliary_info: dict[str, AuxiliaryModelInfo] = {}
        # By the field of each list, and then by the index in it. A reward that failed to load is left out.
        self._loaded = {list_field: self._load_list(list_field) for list_field in spec.reward_lists}
        for eval_set in spec.data.eval or ():
            findings.check("spec.data.eval", partial(PassCriterion.of, eval_set, spec))
        if label := spec.algorithm.filter_metric:
            self._check_training_label(label, "spec.algorithm.filterMetric")
        if spec.data.curriculum and spec.data.curriculum.metric:
            self._check_training_label(spec.data.curriculum.metric, "spec.data.curriculum.metric")
        all_loaded = len(self._reward_fns) == sum(map(len, spec.reward_lists.values()))
        self._check_judges_can_write()
        if all_loaded:
            self._check_auxiliary_models_are_used()

    def check_columns(self, field: str, table: Table, answer_column: str | None) -> None:
        """Checks that the data set `field` has all that its rewards take."""
        list_field = reward_list_field(self._spec, field)
        columns = list(table.columns)
        # A mistyped column of answers is one problem, and not another for each reward that takes it.
        if (answer_column or self._spec.data.sets[field].columns.answer) and "answer" not in columns:
            columns.append("answer")
        for index, reward_fn in self._loaded.get(list_field, {}).items():
            reward = self._spec.reward_lists[list_field][index]
            problems = reward_fn.problems(columns, field)
            for problem in problems:
                self._findings.add(UserError(one_line(f"spec.{list_field}: {reward.curve} {problem}")))
            if isinstance(reward_fn, CodeReward) and not problems:
                self._findings.check(f"spec.data.{field}", partial(reward_fn.require_tests, table))
            if answer_column and reward.name in ANSWER_REWARDS:
                self._findings.check(f"spec.data.{field}", partial(_require_answers, reward.name, table, answer_column))

    def check_auxiliary_models(self, hub: HubClient, set_message: Callable[[str], None]) -> None:
        """Checks all of the auxiliary models but their weights. It needs torch and transformers."""
        unimportable = self._image.broken | self._image.deferred
        for settings in AuxiliarySettings.all_of(self._spec):
            set_message(f"Checking the auxiliary model {settings.model.model}")
            if info := self._findings.check(settings.field, partial(auxiliary.read, self._spec, settings, hub)):
                self._auxiliary_info[settings.model.name] = info
            if settings.model.engine_args and VLLM.folder() and VLLM not in unimportable:
                self._findings.check(settings.field, partial(auxiliary.require_known_arguments, settings))

    def check_teachers(self, policy: "Pretrained") -> None:
        """Checks that each teacher which could be read suits the policy."""
        for settings in AuxiliarySettings.all_of(self._spec):
            info = self._auxiliary_info.get(settings.model.name)
            if settings.is_teacher and info and self._spec.learns:
                self._findings.check(settings.field, partial(auxiliary.require_fit_to_teach, settings, info, policy))

    def check_auxiliary_weights(
        self, hub: HubClient, set_message: Callable[[str], None], *, download: bool
    ) -> dict[str, int]:
        """Checks the auxiliary models' weights, and returns the bytes that are left to download, by each folder."""
        action = "Fetching" if download else "Checking the weights of"
        remote_bytes = {}
        for settings in AuxiliarySettings.all_of(self._spec):
            set_message(f"{action} the auxiliary model {settings.model.model}")
            check = partial(auxiliary.check_weights, settings, hub, download=download)
            folder = self._auxiliary_info[settings.model.name].path
            remote_bytes[folder] = self._findings.check(settings.field, check) or 0
        return remote_bytes

    def build_scorer(self) -> Scorer:
        """Returns the scorer with all rewards. It may be called only once no check has failed."""
        digest = hashlib.sha256()
        for reward_fn in self._reward_fns:
            if isinstance(reward_fn, FunctionReward):
                digest.update(user_code.source_of(reward_fn.function))
        for info in self._auxiliary_info.values():
            digest.update((info.commit or "").encode())
        reward_fns = {list_field: list(loaded.values()) for list_field, loaded in self._loaded.items()}
        return Scorer(self._spec, RewardSet(self._paths, reward_fns), digest.hexdigest(), self._auxiliary_info)

    @property
    def auxiliary_parameters(self) -> dict[str, int]:
        """The size of each auxiliary model that could be read, by its name."""
        return {name: info.parameters for name, info in self._auxiliary_info.items()}

    @property
    def _reward_fns(self) -> list[RewardFn]:
        return [reward_fn for loaded in self._loaded.values() for reward_fn in loaded.values()]

    def _check_training_label(self, label: str, label_field: str) -> None:
        """Checks that every list of rewards that scores training rows can give the label."""
        spec = self._spec
        fields = [field for field in spec.data.sets if field.startswith(("train", "mixture"))]
        scored_fields = [field for field in fields if not spec.is_only_distilled(field)]
        for list_field in dict.fromkeys(reward_list_field(spec, field) for field in scored_fields):
            problem = f"{label_field}: {label} is none of spec.{list_field}"
            rewards = spec.reward_lists.get(list_field, [])
            self._findings.check(label_field, partial(require_known_label, label, rewards, spec, problem))

    def _load_list(self, list_field: str) -> dict[int, RewardFn]:
        loaded = {}
        for index, reward in enumerate(self._spec.reward_lists[list_field]):
            try:
                loaded[index] = load_reward(reward, list_field, self._spec, self._paths)
            except Exception as error:  # noqa: BLE001 - a broken library can raise anything
                if not self._is_secondary_error(error):
                    self._findings.add(error, f"spec.{list_field}")
        return loaded

    def _is_secondary_error(self, error: Exception) -> bool:
        """Whether a reward failed to load for a problem that is reported already, and so is no further one."""
        cause = error.__cause__ or error
        broken_modules = {library.module for library in self._image.broken}
        if isinstance(cause, ModuleNotFoundError) and cause.name in broken_modules:
            return True
        return bool(self._code_snapshot.problems) and isinstance(error, UserImportError | OSError)

    @property
    def _judge_models(self) -> set[str]:
        return {reward_fn.model_name for reward_fn in self._reward_fns if isinstance(reward_fn, JudgeReward)}

    def _check_judges_can_write(self) -> None:
        for settings in AuxiliarySettings.all_of(self._spec):
            if settings.is_reward_model and settings.model.name in self._judge_models:
                problem = f"{settings.model.name} is a reward model, which writes no verdict for a judge"
                self._findings.add(UserError(f"{settings.field}: {problem}; give each of those rewards its own model"))

    def _check_auxiliary_models_are_used(self) -> None:
        reward_fns = self._reward_fns
        if any(isinstance(reward_fn, FunctionReward) and reward_fn.uses_auxiliary_models for reward_fn in reward_fns):
            return  # It may ask any of them.
        used_models = self._judge_models | self._spec.reward_models | self._spec.teachers
        for settings in AuxiliarySettings.all_of(self._spec):
            if settings.model.name not in used_models:
                hint = "name it as a reward's model or a teacher, take auxiliary_models in a function, or remove it"
                self._findings.add(UserError(f"{settings.field}: no reward asks {settings.model.name}; {hint}"))


def _require_answers(reward_name: str, table: Table, column: str) -> None:
    key = "answer" if "answer" in table.columns else column
    for index, row in enumerate(islice(table.rows, _MAX_ROWS_CHECKED)):
        if row.get(key) in (None, "", []):
            raise UserError(f"{table.locate(index)}: the reward {reward_name} needs an answer, and this row has none")
