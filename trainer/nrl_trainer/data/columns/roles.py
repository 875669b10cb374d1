"""Finds which columns hold what."""

from dataclasses import dataclass
from typing import Literal

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.spec.data import DataSet
from nrl_trainer.data.columns.prompt_template import PromptTemplate
from nrl_trainer.data.table import column_key

DataUse = Literal["prompts", "demonstrations", "pairs"]

VERL = "reward_model"
VERL_ANSWER = "reward_model.ground_truth"
CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "question", "problem", "query", "instruction")
_REPLIES = ("completion", "response", "output", "answer", "chosen")
ANSWERS = ("answer", "final_answer", "ground_truth", "solution", "target", "completion", "response", "output")
# The usual names of a pair's columns. The last are those of LLaMA-Factory and ms-swift.
_SIDES = {
    "chosen": ("chosen", "chosen_messages"),
    "rejected": ("rejected", "rejected_messages", "rejected_response"),
}
_ROLES: dict[DataUse, tuple[str, ...]] = {
    "prompts": ("prompt", "answer"),
    "demonstrations": ("prompt", "answer", "reply", "text"),
    "pairs": ("prompt", "chosen", "rejected"),
}


@dataclass(frozen=True)
class ColumnRoles:
    """Each is a column's name, or None where there is none."""

    use: DataUse
    prompt: str | None = None
    input: str | None = None  # Alpaca's input, or Dolly's context.
    system: str | None = None
    tools: str | None = None
    replies: tuple[str, ...] = ()  # A demonstration's, or the chosen and the rejected.
    text: str | None = None
    named_reply: bool = False  # Then it takes the place of a conversation's own last reply.
    images: str | None = None
    named_images: bool = False
    prompt_template: PromptTemplate | None = None  # In place of `prompt`.
    answer: str | None = None  # The column that rewards get as that.

    @property
    def has_prompt(self) -> bool:
        return bool(self.prompt or self.prompt_template)

    @property
    def rendered(self) -> set[str]:
        """The columns that the model sees."""
        named = set(filter(None, (self.prompt, self.input, self.system, self.text, *self.replies)))
        return named | self.prompt_template.columns if self.prompt_template else named


class ColumnFinder:
    """A set's columns, in any letter case. What is found is the name in lower case, unless two columns share that."""

    def __init__(self, source: DataSet, columns: list[str], field: str, *, verl: bool) -> None:
        self._wanted = source.columns
        self._columns = columns
        self._verl = verl
        self._template = source.prompt_template
        self._template_field = f"spec.data.{field}.promptTemplate"
        self._field = f"spec.data.{field}.columns"

    def answer(self) -> str | None:
        """Sets with both `answer` and `solution` keep the short form in the first, so the order decides."""
        if self._verl and self._wanted.answer in (None, VERL_ANSWER):
            return VERL_ANSWER
        self._require("answer")
        return self._given("answer") or self._first(*ANSWERS, but=self._given("prompt"))

    def roles(self, use: DataUse) -> ColumnRoles:
        idle = [role for role in self._wanted.document() if role not in (*_ROLES[use], "images")]
        if idle:
            raise UserError(*(f"{self._field}.{role}: this run reads the set as {use}; remove it" for role in idle))
        self._require("images", *(role for role in _ROLES[use] if (use, role) != ("prompts", "answer")))
        images = self._given("images") or self._first("images", "image")
        named_images = bool(self._wanted.images)
        named = self._given("reply") or self._given("answer") if use == "demonstrations" else None
        template = PromptTemplate.of(self._template, self._columns, self._template_field) if self._template else None
        prompt = None if self._wanted.text or template else self._given("prompt") or self._prompt(use, named)
        replies: list[str | None] = []
        if use == "pairs":
            replies = [self._side("chosen"), self._side("rejected")]
            prompt = None if prompt in replies else prompt  # That conversation has the prompt within it.
        elif not (prompt or template):
            text = self._given("text", "text") if use == "demonstrations" and not named else None
            if not text:
                raise UserError(self._missing("prompt"))
            return ColumnRoles(use, text=text, images=images, named_images=named_images)
        elif use == "demonstrations":
            in_prompt = template.columns if template else {prompt}
            replies = [named or self._first(*(name for name in _REPLIES if name not in in_prompt))]
        return ColumnRoles(
            use,
            prompt=prompt,
            input=self._input(replies) if prompt == "instruction" else None,
            system=self._first("system", "system_prompt"),
            tools=self._first("tools"),
            replies=tuple(filter(None, replies)),
            named_reply=bool(named),
            images=images,
            named_images=named_images,
            prompt_template=template,
        )

    def _input(self, replies: list[str | None]) -> str | None:
        """What follows an instruction, unless the manifest gives that column another role."""
        return self._first(*(name for name in ("input", "context") if name not in (*replies, self._given("answer"))))

    def _side(self, side: str) -> str | None:
        column = self._given(side) or self._first(*_SIDES[side])
        if not column and side == "chosen" and self._first("rejected_messages", "rejected_response"):
            return self._first(*CONVERSATIONS, "response", "output")  # ms-swift names only the rejected side.
        return column

    def _prompt(self, use: DataUse, reply: str | None) -> str | None:
        plain = [name for name in _PROMPTS if self._key(name)]
        conversation = self._first(*CONVERSATIONS)
        if self._verl and "prompt" in plain:
            return "prompt"
        # Sets such as UltraChat repeat a conversation's first message as `prompt`.
        if conversation and (not plain or (use == "demonstrations" and not reply)):
            return conversation
        if len(plain) > 1:
            raise UserError(f"{self._field}.prompt: it could be {' or '.join(plain)}; name one")
        return plain[0] if plain else self._first("input")

    def _key(self, name: str) -> str | None:
        alike = [column for column in self._columns if column_key(column) == column_key(name)]
        return name if len(alike) > 1 and name in alike else column_key(name) if alike else None

    def _first(self, *names: str, but: str | None = None) -> str | None:
        return next((name for name in names if name != but and self._key(name)), None)

    def _given(self, role: str, otherwise: str | None = None) -> str | None:
        name = getattr(self._wanted, role) or otherwise
        return self._key(name) if name else None

    def _require(self, *roles: str) -> None:
        problems = []
        for role in roles:
            if (name := getattr(self._wanted, role)) and not self._key(name):
                hint = suggestion(name, self._columns)
                problems.append(one_line(f"{self._field}.{role}: the data has no column {name}; {hint}"))
            elif role in _SIDES and not self._side(role):
                problems.append(self._missing(role))
        if problems:
            raise UserError(*problems)

    def _missing(self, role: str) -> str:
        return one_line(f"{self._field}.{role}: no column has a usual name; choose from {', '.join(self._columns)}")
