"""`spec.data`: the rows that a run trains and is evaluated on, and how they reach the model."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from nrl_api.errors import suggestion
from nrl_api.schema.base import CelRule, FieldError, Strict, one_of
from nrl_api.schema.cel import ValidationRule, cel_rules, enforce, given, repeats, unused
from nrl_api.schema.markers import Needs, UsedBy
from nrl_api.schema.string_types import CurveName, Passage, Text, Word
from nrl_api.spec.curriculum import Curriculum
from nrl_api.spec.environment import Environment
from nrl_api.spec.rewards import Rewards
from nrl_api.spec.workflow import Workflow

BUILTIN = "builtin:"
ENVIRONMENT_TASKS = f"{BUILTIN}environment"
TASKS = [f"{BUILTIN}counting", ENVIRONMENT_TASKS]
FIRST_HELD_OUT_ROW = 10**9  # It is fixed, so that a run that only evaluates has the same rows as one that trains.
ROW_FUNCTION = "^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_]*$"
_ROWS_MESSAGE = f"give it if path is {ENVIRONMENT_TASKS} or a module:function, and not otherwise"
JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
_HUB_FIELDS = ("subset", "split", "revision")

# Arguments of `apply_chat_template`, and variables of a template, that are not the user's to set, and why.
_RESERVED_TEMPLATE_ARGS = {
    ("self", "conversation", "conversations", "messages"): "the rows give the messages",
    ("tools",): "give them in a column named tools, or in the workflow",
    ("chat_template", "bos_token", "eos_token"): "the model's tokenizer has it",
    (
        "add_generation_prompt",
        "continue_final_message",
    ): "nrl sets it; to begin a completion, set spec.data.replyPrefix",
    ("truncation", "max_length"): "set spec.data.maxTokens and spec.data.overlong",
    ("tokenize", "padding", "tokenizer_kwargs", "return_tensors", "return_dict", "return_assistant_tokens_mask"): (
        "nrl does the tokenizing"
    ),
    ("strftime_now",): "it is a function",
}
_COLUMN_RULES = (
    ValidationRule("text", given("text") & given("prompt", "reply", "answer"), "is learned whole; give it alone"),
)
_DATA_SET_RULES = (
    unused("firstRow", ~given("rows"), "needs rows"),
    ValidationRule(
        "promptTemplate",
        given("promptTemplate") & given("columns.prompt", "columns.text"),
        "takes the place of columns.prompt and columns.text; give only one of them",
    ),
)
DEFAULT_MAX_TOKENS = 4096


def reserved_argument(name: str) -> str | None:
    """Returns why a user may not give the chat template this argument, or None if they may."""
    return next((reason for names, reason in _RESERVED_TEMPLATE_ARGS.items() if name in names), None)


class Columns(Strict):
    """The names of a data set's columns, where they are not the usual ones."""

    prompt: Text | None = Field(
        default=None,
        description="The column of prompts, as text or chat messages. Defaults to the one named prompt, question, "
        "problem, query, instruction, messages or conversations.",
    )
    answer: Text | None = Field(
        default=None,
        description="The column that rewards get as `answer`, with numbers as text. For SFT, it stands for `reply`. "
        "Defaults to verl's `reward_model.ground_truth`; or the first there is of answer, final_answer, "
        "ground_truth, solution, target, completion, response and output; or the assistant's turn that "
        "ends the prompt; or label.",
    )
    reply: Text | None = Field(
        default=None,
        description="The column of completions that SFT learns. Defaults to the prompt's own assistant turns, or the "
        "first there is of completion, response, output, answer and chosen.",
    )
    text: Text | None = Field(
        default=None,
        description="A column of plain text, all of which SFT learns. Defaults to text, if there is no column of "
        "prompts.",
    )
    chosen: Text | None = Field(
        default=None,
        description="The column of the pairs' preferred completions. Defaults to chosen or chosen_messages, or in "
        "ms-swift's layout to messages or response.",
    )
    rejected: Text | None = Field(
        default=None,
        description="The column of the pairs' rejected completions. Defaults to rejected, rejected_messages or "
        "rejected_response.",
    )
    images: Text | None = Field(
        default=None, description="The column of images, for a vision-language model. Defaults to images or image."
    )

    rules = cel_rules(_COLUMN_RULES)

    @model_validator(mode="after")
    def _check(self) -> Self:
        enforce(_COLUMN_RULES, self.document())
        return self


class DataSet(Strict):
    """Where a data set is, and how its rows are read."""

    path: Text = Field(
        description="A Hugging Face data set id; a file, a folder or a glob; or the generated task `builtin:counting`. "
        "With `rows`, it is `builtin:environment` for the environment's own tasks, or a `module:function` that makes "
        "a row from its number."
    )
    rows: int | None = Field(default=None, ge=1, le=10**6, description="The number of rows to generate.")
    first_row: int | None = Field(
        default=None,
        ge=0,
        le=2 * 10**9,
        description="The number of the first generated row. Defaults to 0, or in `eval` to 1,000,000,000.",
    )
    subset: Text | None = Field(default=None, description="The configuration of a Hugging Face data set.")
    split: Text | None = Field(default=None, description="The split of a Hugging Face data set. Defaults to `train`.")
    revision: Word | None = Field(
        default=None,
        description="A branch, tag or commit of a Hugging Face data set. Defaults to `main`. The run keeps the "
        "commit that its first attempt finds.",
    )
    columns: Columns = Field(
        default_factory=Columns, description="Says which columns hold the prompt, the answer and so on."
    )
    prompt_template: Passage | None = Field(
        default=None,
        description="Builds the prompt from several columns, as in `{context} {question}` or "
        "`{extra_info.question}`. Without it, the prompt is one column.",
    )

    rules = (
        *cel_rules(_DATA_SET_RULES),
        CelRule(
            f"!self.path.startsWith('{BUILTIN}') || self.path in {TASKS}", f"the tasks are {', '.join(TASKS)}", "path"
        ),
        CelRule(
            f"has(self.rows) ? self.path.matches('{ROW_FUNCTION}') && self.path != '{TASKS[0]}'"
            f" : self.path != '{ENVIRONMENT_TASKS}'",
            _ROWS_MESSAGE,
            "rows",
        ),
        *(
            CelRule(
                f"!has(self.{field}) || !(has(self.rows) || self.path.startsWith('{BUILTIN}')"
                f" || {list(JSONL_SUFFIXES)}.exists(suffix, self.path.endsWith(suffix)))",
                "only a Hugging Face data set has one",
                field,
            )
            for field in _HUB_FIELDS
        ),
    )

    @property
    def row_function(self) -> str | None:
        """The user's `module:function` that makes the rows, if one does."""
        return self.path if self.rows and not self.path.startswith(BUILTIN) else None

    @property
    def row_numbers(self) -> range:
        """The numbers from which the rows are generated. A set that is read has none."""
        default = FIRST_HELD_OUT_ROW if isinstance(self, EvalSet) else 0
        first = default if self.first_row is None else self.first_row
        return range(first, first + (self.rows or 0))

    @model_validator(mode="after")
    def _check(self) -> Self:
        enforce(_DATA_SET_RULES, self.document())
        if self.path.startswith(BUILTIN) and self.path not in TASKS:
            raise FieldError("path", f"there is no task {self.path}; {suggestion(self.path, TASKS)}")
        is_generated = self.path == ENVIRONMENT_TASKS or (self.row_function and re.fullmatch(ROW_FUNCTION, self.path))
        if bool(self.rows) != bool(is_generated):
            raise FieldError("rows", _ROWS_MESSAGE)
        if self.rows or self.path.startswith(BUILTIN) or self.path.endswith(JSONL_SUFFIXES):
            for field in _HUB_FIELDS:
                if getattr(self, field):
                    raise FieldError(field, "only a Hugging Face data set has one; remove it")
        return self


_WORKFLOW_RULES = (
    ValidationRule("environment", given("environment") & given("workflow"), "give it or workflow, not both"),
)


class ScoredSet(DataSet):
    """A data set that may have episodes and rewards of its own."""

    rewards: Annotated[Rewards | None, Needs.ROLLOUTS] = Field(
        default=None, description="The rewards for this set's rows, in place of `spec.rewards`."
    )
    workflow: Annotated[Workflow | None, Needs.ROLLOUTS] = Field(
        default=None, description="The workflow for this set's rows, in place of the run's workflow or environment."
    )
    environment: Annotated[Environment | None, Needs.ROLLOUTS] = Field(
        default=None, description="The environment for this set's rows, in place of the run's workflow or environment."
    )

    rules = (*DataSet.rules, *cel_rules(_WORKFLOW_RULES))

    @model_validator(mode="after")
    def _check_workflow(self) -> Self:
        enforce(_WORKFLOW_RULES, self.document())
        return self


class Source(ScoredSet):
    """One data set of a mixture."""

    name: CurveName = Field(description="The name of this source in the metrics.")
    weight: float = Field(
        default=1.0,
        gt=0,
        le=10**9,
        description="The relative share of the rows that this source gives, whatever its size.",
    )
    teacher: Annotated[CurveName | None, Needs.ROLLOUTS] = Field(
        default=None, description="The teacher for this source's rows, in place of `spec.algorithm.teacher`."
    )


class EvalSet(ScoredSet):
    """A held-out data set, and how it is sampled and scored."""

    name: CurveName = Field(
        default="test", description="The name of this set in the metrics, as in `eval/test/reward`."
    )
    max_rows: int | None = Field(
        default=None, ge=1, le=10**6, description="Takes only this many rows from the start. Defaults to all."
    )
    samples: Annotated[int | None, Needs.ROLLOUTS] = Field(
        default=None, ge=1, le=1024, description="The number of completions for each row. Defaults to 1."
    )
    temperature: Annotated[float | None, Needs.ROLLOUTS] = Field(
        default=None,
        ge=0,
        le=10,
        description="The sampling temperature. 0 takes the likeliest token. Defaults to `rollout.temperature`.",
    )
    top_p: Annotated[float | None, Needs.ROLLOUTS] = Field(
        default=None, gt=0, le=1, description="The set's own `rollout.topP`. 1 keeps all tokens."
    )
    top_k: Annotated[int | None, Needs.ROLLOUTS] = Field(
        default=None, ge=0, le=2**20, description="The set's own `rollout.topK`. 0 keeps all tokens."
    )
    max_new_tokens: Annotated[int | None, Needs.ROLLOUTS] = Field(
        default=None, ge=1, le=2**20, description="The set's own `rollout.maxNewTokens`, which may be higher or lower."
    )
    pass_at: Annotated[list[Annotated[int, Field(ge=1, le=1024)]] | None, Needs.ROLLOUTS] = Field(
        default=None,
        min_length=1,
        max_length=8,
        description="The values of k for which pass@k is reported. Defaults to 1 and `samples`.",
    )
    pass_label: Annotated[Text | None, Needs.ROLLOUTS] = Field(
        default=None,
        description="The reward that pass@k tests, by the LABEL of its metric `reward/LABEL`. Defaults to the one "
        "that says right or wrong, which is `math` or `exact`, or else the workflow's `score`, or else a "
        "function or judge.",
    )
    pass_reward: Annotated[float | None, Needs.ROLLOUTS] = Field(
        default=None,
        description="A completion passes if that reward, before its weight, is at least this. Defaults to 1.",
    )

    rules = (
        *ScoredSet.rules,
        CelRule(
            "!has(self.passAt) || self.passAt.all(k, k <= (has(self.samples) ? self.samples : 1))",
            "may be at most samples",
            "passAt",
        ),
    )

    @model_validator(mode="after")
    def _check_pass_at(self) -> Self:
        largest_k = max(self.pass_at or [1])
        if largest_k > (self.samples or 1):
            raise FieldError("passAt", f"pass@{largest_k} needs samples: {largest_k} or more")
        return self


_UNIQUE_NAME_RULES = tuple(
    ValidationRule(field, repeats(field, "name"), "give each its own name") for field in ("mixture", "eval")
)


class Data(Strict):
    """All data sets of a run, and the settings that they share."""

    train: Annotated[DataSet | None, UsedBy.STEPS] = Field(default=None, description="The rows to train on.")
    mixture: Annotated[list[Source] | None, UsedBy.STEPS] = Field(
        default=None, min_length=1, max_length=16, description="In place of `train`, mixes several sources by weight."
    )
    eval: list[EvalSet] | None = Field(
        default=None, min_length=1, max_length=8, description="The held-out sets to evaluate on."
    )
    warm_up: DataSet | None = Field(default=None, description="The demonstrations for `spec.warmUp`.")
    expert: DataSet | None = Field(default=None, description="The demonstrations for `spec.algorithm.expert`.")
    shuffle: Annotated[bool | None, UsedBy.STEPS] = Field(
        default=None,
        description="If true, the rows to train on are shuffled anew for each pass. If false, they keep their order. "
        "Defaults to true.",
    )
    curriculum: Curriculum | None = Field(
        default=None,
        description="Draws the rows that have been too easy or too hard more seldom, before any completion is "
        "sampled for them. `{}` turns it on.",
    )
    system_prompt: Annotated[Passage | None, UsedBy.DATA_SETS] = Field(
        default=None, description="A system message for each prompt that has none of its own."
    )
    template_args: Annotated[dict[str, JsonValue] | None, UsedBy.DATA_SETS] = Field(
        default=None, description="Arguments for the chat template, such as `enable_thinking: false`."
    )
    reply_prefix: Annotated[Passage | None, Needs.ROLLOUTS] = Field(
        default=None,
        description="Text with which each sampled completion begins. Rewards see it, and it is not in the loss.",
    )
    max_prompt_tokens: int = Field(default=1024, ge=1, le=2**20, description="The most tokens in a prompt.")
    max_tokens: int = Field(
        default=DEFAULT_MAX_TOKENS,
        ge=2,
        le=2**20,
        description="The most tokens in a full conversation: a demonstration, a side of a pair, a workflow's "
        "episode, or a prompt with its sampled completion. At its default, the last is left to "
        "`maxPromptTokens` and `maxNewTokens`.",
    )
    overlong: Annotated[Literal["drop", "truncate", "truncate-left", "fail"], UsedBy.DATA_SETS] = Field(
        default="drop",
        description="Says what becomes of a row over either limit; the log counts them. `truncate` cuts the end of a "
        "demonstration or a pair, and still drops a row whose prompt is too long. `truncate-left` cuts the start of "
        "the prompt.",
    )

    rules = (
        CelRule("!(has(self.train) && has(self.mixture))", one_of("train", "mixture").message),
        *cel_rules(_UNIQUE_NAME_RULES),
    )

    @property
    def sets(self) -> dict[str, DataSet]:
        """Every data set, by its path under `spec.data`, such as `train` and `eval[0]`."""
        single = {"train": self.train, "warmUp": self.warm_up, "expert": self.expert}
        by_path = {path: data_set for path, data_set in single.items() if data_set}
        for index, source in enumerate(self.mixture or ()):
            by_path[f"mixture[{index}]"] = source
        for index, eval_set in enumerate(self.eval or ()):
            by_path[f"eval[{index}]"] = eval_set
        return by_path

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.train and self.mixture:
            self.require_one_of("train", "mixture")
        enforce(_UNIQUE_NAME_RULES, self.document())
        for name in self.template_args or ():
            if reason := reserved_argument(name):
                raise FieldError(f"templateArgs.{name}", f"cannot be given here: {reason}")
        return self
