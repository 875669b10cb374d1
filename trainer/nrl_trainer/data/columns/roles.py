"""Finds which column of a data set has which role, from `columns` in the manifest or else from the usual names."""

from dataclasses import dataclass
from typing import Literal

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.spec.data import DataSet
from nrl_trainer.data.columns.prompt_template import PromptTemplate
from nrl_trainer.data.table import column_key

DataUse = Literal["prompts", "demonstrations", "pairs"]  # For RL, for SFT and for DPO.

VERL_COLUMN = "reward_model"
VERL_ANSWER = "reward_model.ground_truth"
# These are the usual names for each role, the preferred one first.
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
ANSWER_COLUMNS = ("answer", "final_answer", "ground_truth", "solution", "target", "completion", "response", "output")
_PROMPT_COLUMNS = ("prompt", "question", "problem", "query", "instruction")
_COMPLETION_COLUMNS = ("completion", "response", "output", "answer", "chosen")
_PAIR_COLUMNS = {  # The later names are those of LLaMA-Factory and ms-swift.
    "chosen": ("chosen", "chosen_messages"),
    "rejected": ("rejected", "rejected_messages", "rejected_response"),
}
# These are the keys of `columns` that each use takes, besides `images`.
_ROLES_BY_USE: dict[DataUse, tuple[str, ...]] = {
    "prompts": ("prompt", "answer"),
    "demonstrations": ("prompt", "answer", "reply", "text"),
    "pairs": ("prompt", "chosen", "rejected"),
}


@dataclass(frozen=True)
class ColumnRoles:
    """The name of the column for each role, or None where the data set has none."""

    use: DataUse
    prompt: str | None = None
    prompt_template: PromptTemplate | None = None  # It takes the place of `prompt`.
    input: str | None = None  # Alpaca's input, or Dolly's context.
    system: str | None = None
    tools: str | None = None
    completions: tuple[str, ...] = ()  # A demonstration's one, or the chosen and the rejected.
    text: str | None = None  # Plain text, which goes through no chat template.
    images: str | None = None
    answer: str | None = None  # Rewards get it as `answer`.
    completion_is_explicit: bool = False  # The manifest names it, so it replaces a conversation's own last turn.
    images_are_explicit: bool = False  # The manifest names them, so the column holds nothing else.

    @property
    def has_prompt(self) -> bool:
        return bool(self.prompt or self.prompt_template)

    @property
    def rendered(self) -> set[str]:
        """The columns that the model sees."""
        columns = set(filter(None, (self.prompt, self.input, self.system, self.text, *self.completions)))
        return columns | self.prompt_template.columns if self.prompt_template else columns


class ColumnFinder:
    """Looks for a set's columns in any letter case. It returns a name in lower case, unless two columns share that."""

    def __init__(self, source: DataSet, columns: list[str], field: str, *, verl: bool) -> None:
        """`verl` says that the rows are in verl's layout, with the answer within `reward_model`."""
        self._source = source
        self._columns = columns
        self._is_verl = verl
        self._where = f"spec.data.{field}"

    def answer(self) -> str | None:
        """Returns the column of answers. Sets with both `answer` and `solution` keep the short form in the first."""
        if self._is_verl and self._source.columns.answer in (None, VERL_ANSWER):
            return VERL_ANSWER
        self._require("answer")
        return self._explicit("answer") or self._first(*ANSWER_COLUMNS, excluding=self._explicit("prompt"))

    def roles(self, use: DataUse) -> ColumnRoles:
        """Returns the column for every role but `answer`."""
        self._check_manifest(use)
        images = self._explicit("images") or self._first("images", "image")
        images_are_explicit = bool(self._source.columns.images)
        explicit_completion = None
        if use == "demonstrations":
            explicit_completion = self._explicit("reply") or self._explicit("answer")
        template = None
        if self._source.prompt_template:
            where = f"{self._where}.promptTemplate"
            template = PromptTemplate.parse(self._source.prompt_template, self._columns, where)
        prompt = None
        if not template and not self._source.columns.text:
            prompt = self._explicit("prompt") or self._find_prompt(use, explicit_completion)

        completions: list[str | None] = []
        if use == "pairs":
            completions = [self._find_pair_column("chosen"), self._find_pair_column("rejected")]
            if prompt in completions:  # That conversation has the prompt within it.
                prompt = None
        elif not prompt and not template:
            may_be_text = use == "demonstrations" and not explicit_completion
            text = self._resolve(self._source.columns.text or "text") if may_be_text else None
            if not text:
                raise UserError(self._missing_message("prompt"))
            return ColumnRoles(use, text=text, images=images, images_are_explicit=images_are_explicit)
        elif use == "demonstrations":
            in_prompt = template.columns if template else {prompt}
            candidates = (name for name in _COMPLETION_COLUMNS if name not in in_prompt)
            completions = [explicit_completion or self._first(*candidates)]
        return ColumnRoles(
            use,
            prompt=prompt,
            prompt_template=template,
            input=self._find_input(completions) if prompt == "instruction" else None,
            system=self._first("system", "system_prompt"),
            tools=self._first("tools"),
            completions=tuple(filter(None, completions)),
            images=images,
            completion_is_explicit=bool(explicit_completion),
            images_are_explicit=images_are_explicit,
        )

    def _check_manifest(self, use: DataUse) -> None:
        """Refuses a role that this use does not have, and a column that the data does not have."""
        roles = _ROLES_BY_USE[use]
        unused = [role for role in self._source.columns.document() if role not in (*roles, "images")]
        if unused:
            raise UserError(
                *(f"{self._where}.columns.{role}: this run reads the set as {use}; remove it" for role in unused)
            )
        if use == "prompts":
            roles = ("prompt",)  # The method `answer` checks the other, which may name verl's nested key.
        self._require("images", *roles)

    def _require(self, *roles: str) -> None:
        problems = []
        for role in roles:
            name = getattr(self._source.columns, role)
            if name and not self._resolve(name):
                hint = suggestion(name, self._columns)
                problems.append(one_line(f"{self._where}.columns.{role}: the data has no column {name}; {hint}"))
            elif role in _PAIR_COLUMNS and not self._find_pair_column(role):
                problems.append(self._missing_message(role))
        if problems:
            raise UserError(*problems)

    def _find_prompt(self, use: DataUse, explicit_completion: str | None) -> str | None:
        candidates = [name for name in _PROMPT_COLUMNS if self._resolve(name)]
        conversation = self._first(*CONVERSATION_COLUMNS)
        if self._is_verl and "prompt" in candidates:
            return "prompt"
        # Sets such as UltraChat repeat a conversation's first message as `prompt`.
        if conversation and (not candidates or (use == "demonstrations" and not explicit_completion)):
            return conversation
        if len(candidates) > 1:
            raise UserError(f"{self._where}.columns.prompt: it could be {' or '.join(candidates)}; name one")
        return candidates[0] if candidates else self._first("input")

    def _find_input(self, completions: list[str | None]) -> str | None:
        """Returns the column that follows an instruction, unless the manifest gives that column another role."""
        taken = (*completions, self._explicit("answer"))
        return self._first(*(name for name in ("input", "context") if name not in taken))

    def _find_pair_column(self, role: str) -> str | None:
        column = self._explicit(role) or self._first(*_PAIR_COLUMNS[role])
        if not column and role == "chosen" and self._first("rejected_messages", "rejected_response"):
            return self._first(*CONVERSATION_COLUMNS, "response", "output")  # ms-swift names only the rejected side.
        return column

    def _explicit(self, role: str) -> str | None:
        """Returns the column that the manifest names for a role."""
        name = getattr(self._source.columns, role)
        return self._resolve(name) if name else None

    def _first(self, *names: str, excluding: str | None = None) -> str | None:
        """Returns the first of the names that the data has."""
        return next((name for name in names if name != excluding and self._resolve(name)), None)

    def _resolve(self, name: str) -> str | None:
        """Returns the key under which rows have the column of this name, or None if they lack it."""
        matches = [column for column in self._columns if column_key(column) == column_key(name)]
        if len(matches) > 1 and name in matches:
            return name
        return column_key(name) if matches else None

    def _missing_message(self, role: str) -> str:
        choices = ", ".join(self._columns)
        return one_line(f"{self._where}.columns.{role}: no column has a usual name; choose from {choices}")
