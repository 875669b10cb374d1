"""Loads the rewards, and checks them against the data and their auxiliary models."""

import hashlib
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

from nrl_api.errors import UserError, one_line
from nrl_api.spec.root import TrainingSpec
from nrl_trainer import user_code
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data.table import Table
from nrl_trainer.hub.client import HubClient
from nrl_trainer.preflight import auxiliary
from nrl_trainer.preflight.findings import Findings
from nrl_trainer.preflight.image import ImageChecks
from nrl_trainer.preflight.libraries import VLLM
from nrl_trainer.rewards import reward_set
from nrl_trainer.rewards.auxiliary import AuxiliaryModelInfo, AuxiliarySettings
from nrl_trainer.rewards.built_in import ANSWER_REWARDS
from nrl_trainer.rewards.functions import FunctionReward
from nrl_trainer.rewards.judge import JudgeReward
from nrl_trainer.rewards.pass_criterion import PassCriterion
from nrl_trainer.rewards.protocol import RewardFn
from nrl_trainer.rewards.reward_set import CodePaths, RewardSet
from nrl_trainer.rewards.scorer import Scorer
from nrl_trainer.user_code import UserImportError

_ROWS_READ = 20_000  # Every attempt reads them. A later row without an answer is a counted error of its step.


class RewardChecks:
    def __init__(self, spec: TrainingSpec, frozen: CodeSnapshot, image: ImageChecks, findings: Findings) -> None:
        """A reward that fails for a fault that is known already is no further problem."""
        project = (frozen.project or Path()).absolute()
        missing = {library.module for library in image.broken}
        self._spec = spec
        self._image = image
        self._findings = findings
        self._folders = CodePaths(project, (frozen.workdir or project).absolute())
        self._loaded: dict[str, dict[int, RewardFn]] = {field: {} for field in spec.reward_lists}
        self._files: dict[str, AuxiliaryModelInfo] = {}
        for field, rewards in spec.reward_lists.items():
            for at, reward in enumerate(rewards):
                try:
                    self._loaded[field][at] = reward_set.load_reward(reward, field, spec, self._folders)
                except Exception as error:  # noqa: BLE001 - a broken library can raise anything
                    cause = error.__cause__ or error
                    echo = isinstance(cause, ModuleNotFoundError) and cause.name in missing
                    if not echo and not (frozen.problems and isinstance(error, UserImportError | OSError)):
                        findings.add(error, f"spec.{field}")
        for held_out in spec.data.eval or ():
            findings.check("spec.data.eval", partial(PassCriterion.of, held_out, spec))
        if len(self._graders) == sum(map(len, spec.reward_lists.values())):
            self._require_askers()

    def require_fit(self, field: str, table: Table, answer_column: str | None) -> None:
        """Whether the data set `field` has all that its rewards take."""
        listed = reward_set.reward_list_field(self._spec, field)
        # A mistyped column of answers is one problem, and not another for each reward that takes it.
        named = answer_column or self._spec.data.sets[field].columns.answer
        columns = list(dict.fromkeys([*table.columns, *["answer"] * bool(named)]))
        for at, grader in self._loaded.get(listed, {}).items():
            reward = self._spec.reward_lists[listed][at]
            for problem in grader.problems(columns, field):
                self._findings.add(UserError(one_line(f"spec.{listed}: {reward.curve} {problem}")))
            if answer_column and reward.name in ANSWER_REWARDS:
                self._findings.check(f"spec.data.{field}", partial(_require_answers, reward.name, table, answer_column))

    def check_models(self, client: HubClient, doing: Callable[[str], None]) -> None:
        """All but the weights of the auxiliary models. It needs torch and transformers."""
        doubtful = self._image.broken | self._image.deferred
        for each in AuxiliarySettings.all_of(self._spec):
            doing(f"Checking the auxiliary model {each.model.model}")
            if files := self._findings.check(each.field, partial(auxiliary.read, self._spec, each, client)):
                self._files[each.model.name] = files
            if each.model.engine_args and VLLM.folder() and VLLM not in doubtful:
                self._findings.check(each.field, partial(auxiliary.require_known_arguments, each))

    def check_weights(self, client: HubClient, doing: Callable[[str], None], *, download: bool) -> dict[str, int]:
        """Returns the bytes that are left to download of each auxiliary model, by its folder."""
        remote_bytes = {}
        for each in AuxiliarySettings.all_of(self._spec):
            doing(f"{'Fetching' if download else 'Checking the weights of'} the auxiliary model {each.model.model}")
            check = partial(auxiliary.check_weights, each, client, download=download)
            remote_bytes[self._files[each.model.name].path] = self._findings.check(each.field, check) or 0
        return remote_bytes

    def scorer(self) -> Scorer:
        """Once the findings are concluded."""
        sources = [user_code.source_of(each.function) for each in self._graders if isinstance(each, FunctionReward)]
        commits = [(files.commit or "").encode() for files in self._files.values()]
        graders = {field: list(loaded.values()) for field, loaded in self._loaded.items()}
        fingerprint = hashlib.sha256(b"".join([*sources, *commits])).hexdigest()
        return Scorer(self._spec, RewardSet(self._folders, graders), fingerprint, self._files)

    @property
    def parameters(self) -> dict[str, int]:
        """The size of each auxiliary model that could be read, by its name."""
        return {name: files.parameters for name, files in self._files.items()}

    @property
    def _graders(self) -> list[RewardFn]:
        return [grader for loaded in self._loaded.values() for grader in loaded.values()]

    def _require_askers(self) -> None:
        if any(isinstance(each, FunctionReward) and each.uses_auxiliary_models for each in self._graders):
            return
        asked = {each.model_name for each in self._graders if isinstance(each, JudgeReward)}
        for each in AuxiliarySettings.all_of(self._spec):
            if each.model.name not in asked:
                way_out = "name it as a judge's model, take auxiliary_models in a function, or remove it"
                self._findings.add(UserError(f"{each.field}: no reward asks {each.model.name}; {way_out}"))


def _require_answers(name: str, table: Table, column: str) -> None:
    key = "answer" if "answer" in table.columns else column
    for index, row in enumerate(islice(table.rows, _ROWS_READ)):
        if row.get(key) in (None, "", []):
            raise UserError(f"{table.locate(index)}: the reward {name} needs an answer, and this row has none")
