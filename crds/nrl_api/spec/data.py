"""The rows that a run learns from and is measured on, and how they reach the model."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from nrl_api.errors import suggestion
from nrl_api.schema.base import CelRule, FieldError, Strict, one_of
from nrl_api.schema.cel import ValidationRule, given, refuse, repeats, rules_of
from nrl_api.schema.string_types import CurveName, Passage, Text, Word
from nrl_api.spec.rewards import Rewards

BUILTIN = "builtin:"
TASKS = [f"{BUILTIN}counting"]
JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
_HUB_FIELDS = ("subset", "split", "revision")

# Arguments of `apply_chat_template`, and variables of a template, that are not the user's to set, and why.
_RESERVED = {
    ("self", "conversation", "conversations", "messages"): "the rows give the messages",
    ("tools",): "give them in a column named tools, or in the workflow",
    ("chat_template", "bos_token", "eos_token"): "the model's tokenizer has it",
    ("add_generation_prompt", "continue_final_message"): "nrl sets it; to begin each reply, set spec.data.replyPrefix",
    ("truncation", "max_length"): "set spec.data.maxTokens and spec.data.overlong",
    ("tokenize", "padding", "tokenizer_kwargs", "return_tensors", "return_dict", "return_assistant_tokens_mask"): (
        "nrl does the tokenizing"
    ),
    ("strftime_now",): "it is a function",
}
_TEXT_ALONE = (
    ValidationRule("text", given("text") & given("prompt", "reply", "answer"), "is learned whole; give it alone"),
)
_ONE_PROMPT = (
    ValidationRule(
        "promptTemplate",
        given("promptTemplate") & given("columns.prompt", "columns.text"),
        "takes the place of columns.prompt and columns.text; give only one of them",
    ),
)
DEFAULT_MAX_TOKENS = 4096


def reserved_argument(name: str) -> str | None:
    """Why a user may not give the chat template this argument, if that is so."""
    return next((reason for names, reason in _RESERVED.items() if name in names), None)


class Columns(Strict):
    prompt: Text | None = Field(
        default=None,
        description="The column of prompts, as text or chat messages. "
        "Unset: the one named prompt, question, problem, query, instruction, messages or conversations.",
    )
    answer: Text | None = Field(
        default=None,
        description="The column that rewards get as `answer`, with numbers as text. For SFT, it stands for `reply`. "
        "Unset: verl's `reward_model.ground_truth`; or the first there is of answer, final_answer, ground_truth, "
        "solution, target, completion, response and output; or the assistant's turn that ends the prompt; or label.",
    )
    reply: Text | None = Field(
        default=None,
        description="For SFT, the column of replies to learn. Unset: the prompt's own assistant turns, or the first "
        "there is of completion, response, output, answer and chosen.",
    )
    text: Text | None = Field(
        default=None,
        description="For SFT, a column of plain text to learn whole. Unset: text, if there is no column of prompts.",
    )
    chosen: Text | None = Field(
        default=None,
        description="For DPO, the column of better replies. "
        "Unset: chosen or chosen_messages; or in ms-swift's layout, messages or response.",
    )
    rejected: Text | None = Field(
        default=None, description="And that of worse ones. Unset: rejected, rejected_messages or rejected_response."
    )
    images: Text | None = Field(
        default=None, description="For a vision-language model, the column of images. Unset: images or image."
    )

    rules = rules_of(_TEXT_ALONE)

    @model_validator(mode="after")
    def _check(self) -> Self:
        refuse(_TEXT_ALONE, self.document())
        return self


class DataSet(Strict):
    path: Text = Field(
        description="A Hugging Face data set id; a file, a folder or a glob; or the generated task `builtin:counting`."
    )
    subset: Text | None = Field(default=None, description="The configuration of a Hugging Face data set.")
    split: Text | None = Field(default=None, description="The split of a Hugging Face data set. Unset: `train`.")
    revision: Word | None = Field(
        default=None,
        description="A branch, tag or commit of a Hugging Face data set. Unset: `main`. "
        "The run keeps the commit that its first attempt finds.",
    )
    columns: Columns = Field(default_factory=Columns, description="Which columns hold what.")
    prompt_template: Passage | None = Field(
        default=None,
        description="Makes the prompt of several columns, as in `{context} {question}` or `{extra_info.question}`. "
        "Unset: the prompt is one column.",
    )

    rules = (
        *rules_of(_ONE_PROMPT),
        CelRule(
            f"!self.path.startsWith('{BUILTIN}') || self.path in {TASKS}", f"the tasks are {', '.join(TASKS)}", "path"
        ),
        *(
            CelRule(
                f"!has(self.{field}) || !(self.path.startsWith('{BUILTIN}')"
                f" || {list(JSONL_SUFFIXES)}.exists(suffix, self.path.endsWith(suffix)))",
                "only a Hugging Face data set has one",
                field,
            )
            for field in _HUB_FIELDS
        ),
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        refuse(_ONE_PROMPT, self.document())
        if self.path.startswith(BUILTIN) and self.path not in TASKS:
            raise FieldError("path", f"there is no task {self.path}; {suggestion(self.path, TASKS)}")
        if self.path.startswith(BUILTIN) or self.path.endswith(JSONL_SUFFIXES):
            for field in _HUB_FIELDS:
                if getattr(self, field):
                    raise FieldError(field, "only a Hugging Face data set has one; remove it")
        return self


class Source(DataSet):
    name: CurveName = Field(description="Names its curve.")
    weight: float = Field(default=1.0, gt=0, le=10**9, description="Its share of the rows, whatever its size.")
    rewards: Rewards | None = Field(default=None, description="For its rows, in place of `spec.rewards`.")


class EvalSet(DataSet):
    name: CurveName = Field(default="test", description="Names its results, as in `eval/test/reward`.")
    rewards: Rewards | None = Field(default=None, description="For its rows, in place of `spec.rewards`.")
    max_rows: int | None = Field(default=None, ge=1, le=10**6, description="Takes only the first rows. Unset: all.")
    samples: int | None = Field(default=None, ge=1, le=1024, description="Replies to each row. Unset: 1.")
    temperature: float | None = Field(
        default=None, ge=0, le=10, description="0 takes the likeliest token. Unset: `rollout.temperature`."
    )
    pass_at: list[Annotated[int, Field(ge=1, le=1024)]] | None = Field(
        default=None, min_length=1, max_length=8, description="Each k of pass@k. Unset: 1, and `samples`."
    )
    pass_label: Text | None = Field(
        default=None,
        description="The reward that pass@k tests, as its curve `reward/LABEL` is named. Unset: the one that says "
        "right or wrong, which is `math` or `exact`, or else the workflow's `score`, or else a function or judge.",
    )
    pass_reward: float | None = Field(
        default=None, description="A reply passes if that reward, before its weight, is at least this. Unset: 1."
    )

    rules = (
        *DataSet.rules,
        CelRule(
            "!has(self.passAt) || self.passAt.all(k, k <= (has(self.samples) ? self.samples : 1))",
            "may be at most samples",
            "passAt",
        ),
    )

    @model_validator(mode="after")
    def _check_k(self) -> Self:
        if (most := max(self.pass_at or [1])) > (self.samples or 1):
            raise FieldError("passAt", f"pass@{most} needs samples: {most} or more")
        return self


_REFUSALS = tuple(
    ValidationRule(field, repeats(field, "name"), "give each its own name") for field in ("mixture", "eval")
)


class Data(Strict):
    train: DataSet | None = Field(default=None, description="The rows to train on, shuffled anew for each pass.")
    mixture: list[Source] | None = Field(
        default=None, min_length=1, max_length=16, description="Or several sources, mixed by weight."
    )
    eval: list[EvalSet] | None = Field(default=None, min_length=1, max_length=8, description="Held-out sets.")
    warm_up: DataSet | None = Field(default=None, description="The demonstrations for `spec.warmUp`.")
    expert: DataSet | None = Field(default=None, description="The demonstrations for `spec.algorithm.expert`.")
    system_prompt: Passage | None = Field(
        default=None, description="A system message for each prompt that has none of its own."
    )
    template_args: dict[str, JsonValue] | None = Field(
        default=None, description="Arguments for the chat template, such as `enable_thinking: false`."
    )
    reply_prefix: Passage | None = Field(
        default=None, description="Text that each sampled reply goes on from. Rewards see it, and it is not learned."
    )
    max_prompt_tokens: int = Field(default=1024, ge=1, le=2**20, description="The longest prompt.")
    max_tokens: int = Field(
        default=DEFAULT_MAX_TOKENS,
        ge=2,
        le=2**20,
        description="The longest whole conversation: a demonstration, a side of a pair, a workflow's episode, or a "
        "prompt with its sampled reply. At its default, the last is left to `maxPromptTokens` and `maxNewTokens`.",
    )
    overlong: Literal["drop", "truncate", "fail"] = Field(
        default="drop",
        description="What becomes of a row over either limit; the log counts them. `truncate` cuts the end of a "
        "demonstration or a pair, and still drops a row whose prompt is too long.",
    )

    rules = (
        CelRule("!(has(self.train) && has(self.mixture))", one_of("train", "mixture").message),
        *rules_of(_REFUSALS),
    )

    @property
    def sets(self) -> dict[str, DataSet]:
        """Every data set, by its field under `spec.data`."""
        single = {"train": self.train, "warmUp": self.warm_up, "expert": self.expert}
        listed = {"mixture": self.mixture or (), "eval": self.eval or ()}
        return {field: each for field, each in single.items() if each} | {
            f"{field}[{at}]": each for field, some in listed.items() for at, each in enumerate(some)
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.train and self.mixture:
            self.require_one_of("train", "mixture")
        refuse(_REFUSALS, self.document())
        for name in self.template_args or ():
            if reason := reserved_argument(name):
                raise FieldError(f"templateArgs.{name}", f"cannot be given here: {reason}")
        return self
