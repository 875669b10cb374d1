"""Finds which columns hold what."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from nrl_api.data import Columns
from nrl_api.errors import UserError, one_line, suggestion

Use = Literal["prompts", "demonstrations", "pairs"]

VERL = "reward_model"
CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "question", "problem", "query", "instruction")
_REPLIES = ("completion", "response", "output", "answer", "chosen")
_ANSWERS = ("answer", "final_answer", "ground_truth", "solution", "target", "completion", "response", "output")
_READS = {
    "prompts": ("prompt", "answer"),
    "demonstrations": ("prompt", "reply", "text"),
    "pairs": ("prompt", "chosen", "rejected"),
}


def folded(name: str) -> str:
    return name.strip().lower()


@dataclass(frozen=True)
class Layout:
    """Each is a column's name, or None where there is none."""

    use: Use
    prompt: str | None = None
    input: str | None = None  # Alpaca's.
    system: str | None = None
    tools: str | None = None
    replies: tuple[str, ...] = ()  # A demonstration's, or the chosen and the rejected.
    text: str | None = None
    named_reply: bool = False  # Then it takes the place of a conversation's own last reply.

    @classmethod
    def find(cls, use: Use, wanted: Columns, columns: list[str], field: str) -> "Layout":
        names = _Names(wanted, columns, f"spec.data.{field}.columns")
        names.require(*(role for role in _READS[use] if role != "answer"))
        if use == "demonstrations" and (text := names.given("text")):
            return cls(use, text=text)
        replies: tuple[str | None, ...] = ()
        if use == "pairs":
            names.all_of(*(partial(names.one, side, side) for side in ("chosen", "rejected")))
            replies = tuple(names.one(side, side) for side in ("chosen", "rejected"))
        prompt = names.given("prompt") or _prompt(use, names)
        if not prompt and use == "demonstrations" and not wanted.reply and (text := names.first("text")):
            return cls(use, text=text)
        if not prompt and use != "pairs":
            raise names.missing("prompt")
        if use == "demonstrations":
            whole = prompt in CONVERSATIONS  # Then a column such as `answer` is a note on it, and not a further turn.
            replies = (names.given("reply") or names.first(*(_REPLIES[:3] if whole else _REPLIES), but=prompt),)
        extra = names.first("input") if prompt == "instruction" else None
        system = names.first("system", "system_prompt")
        found = tuple(filter(None, replies))
        return cls(use, prompt, extra, system, names.first("tools"), found, named_reply=bool(wanted.reply))

    @property
    def rendered(self) -> set[str]:
        """The columns that the model sees."""
        return set(filter(None, (self.prompt, self.input, self.system, self.text, *self.replies)))


def answer_of(wanted: Columns, columns: list[str], field: str) -> str | None:
    """Sets with both `answer` and `solution` keep the short form in the first, so the order decides."""
    names = _Names(wanted, columns, f"spec.data.{field}.columns")
    return names.given("answer") or names.first(VERL, *_ANSWERS, but=names.key(wanted.prompt or ""))


def _prompt(use: Use, names: "_Names") -> str | None:
    plain, conversation = [name for name in _PROMPTS if names.first(name)], names.first(*CONVERSATIONS)
    if "prompt" in plain and names.first(VERL):
        return "prompt"
    # Sets such as UltraChat repeat a conversation's first message as `prompt`.
    if conversation and (not plain or (use == "demonstrations" and not names.wanted.reply)):
        return conversation
    if len(plain) > 1:
        raise UserError(f"{names.field}.prompt: it could be {' or '.join(plain)}; name one")
    return plain[0] if plain else names.first("input")


class _Names:
    def __init__(self, wanted: Columns, columns: list[str], field: str) -> None:
        self.wanted, self.field, self._columns = wanted, field, columns

    def key(self, name: str) -> str | None:
        """Only where two columns differ by their letter case alone does it matter."""
        alike = [column for column in self._columns if folded(column) == folded(name)]
        return name if len(alike) > 1 and name in alike else folded(name) if alike else None

    def first(self, *names: str, but: str | None = None) -> str | None:
        return next((name for name in names if name != but and self.key(name)), None)

    def given(self, role: str) -> str | None:
        if (name := getattr(self.wanted, role)) and not self.key(name):
            hint = suggestion(name, self._columns)
            raise UserError(one_line(f"{self.field}.{role}: the data has no column {name}; {hint}"))
        return self.key(name) if name else None

    def one(self, role: str, usual: str) -> str:
        if not (name := self.given(role) or self.first(usual)):
            raise self.missing(role)
        return name

    def missing(self, role: str) -> UserError:
        choices = ", ".join(self._columns)
        return UserError(one_line(f"{self.field}.{role}: no column has a usual name; choose from {choices}"))

    def require(self, *roles: str) -> None:
        self.all_of(*(partial(self.given, role) for role in roles))

    def all_of(self, *searches: Callable[[], object]) -> None:
        problems: list[str] = []
        for search in searches:
            try:
                search()
            except UserError as error:
                problems += error.problems
        if problems:
            raise UserError(*problems)
