"""Turns rows into tokens, and holds them to the limits on length."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice

from nrl_api.errors import UserError, one_line
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.data.chat import Chat, Span
from nrl_trainer.data.columns import Layout, Use
from nrl_trainer.data.conversations import (
    EQUAL_SIDES,
    NO_REPLY,
    Conversation,
    Passage,
    Shape,
    consumed_columns,
    shape_of,
)
from nrl_trainer.data.images import Image, ImageReader
from nrl_trainer.data.table import Row, Table
from nrl_trainer.data.templated import Templated
from nrl_trainer.data.tools import name_of
from nrl_trainer.data.turns import Turns
from nrl_trainer.data.unused_columns import UnseenColumns, left_out_by_template
from nrl_trainer.samples import Completion, Images, Sample

LONG_PROMPT = "prompt too long"
LONG_WHOLE = "conversation too long"
_BATCH_ROWS = 512
_BATCH_CHARACTERS = 2**19


@dataclass(frozen=True)
class Limit:
    tokens: int
    field: str  # That sets it.


@dataclass(frozen=True)
class Limits:
    prompt: Limit
    whole: Limit
    overlong: str

    @classmethod
    def of(cls, spec: TrainingSpec, use: Use, context: int | None) -> "Limits":
        data = spec.data
        prompts = [Limit(data.max_prompt_tokens, "spec.data.maxPromptTokens")]
        wholes = [Limit(data.max_tokens, "spec.data.maxTokens")]
        if use == "prompts":
            prompts.append(Limit(spec.max_episode_tokens - 1, "spec.data.maxTokens"))
        if context:
            wholes.append(Limit(context, "spec.model.name"))
            if use == "prompts":
                prompts.append(Limit(context - spec.rollout.max_new_tokens, "spec.rollout.maxNewTokens"))
        prompt, whole = (min(limits, key=lambda limit: limit.tokens) for limits in (prompts, wholes))
        return cls(prompt, whole, data.overlong)


@dataclass(frozen=True)
class Side:
    text: str
    tokens: list[int]
    places: list[Span]  # Of the tokens in the text. A prompt has neither these nor the next.
    loss_mask: list[bool]
    images: Images = ()
    images_end: int = 0  # It cannot be cut before this token.
    partial: bool = False  # Only the start of the text was tokenized, since that is past the limits already.

    @property
    def prompt_length(self) -> int:
        return self.loss_mask.index(True) if True in self.loss_mask else len(self.tokens)

    def sample(self) -> Sample:
        start = self.prompt_length
        return Sample(
            self.tokens[:start], Completion(self.tokens[start:], [], loss_mask=self.loss_mask[start:]), self.images
        )

    def cut(self, length: int) -> "Side":
        text = self.text[: self.places[length - 1][1]] if length < len(self.tokens) else self.text
        return replace(
            self, text=text, tokens=self.tokens[:length], places=self.places[:length], loss_mask=self.loss_mask[:length]
        )

    def showing(self, images: list[Image], placeholder: int) -> "Side":
        """With each image's tokens in place of its placeholder."""
        found = [at for at, token in enumerate(self.tokens) if token == placeholder]
        if self.partial and len(found) < len(images):  # The others are past the limits, so it cannot be cut at all.
            shown = self.showing(images[: len(found)], placeholder)
            return replace(shown, images_end=len(shown.tokens))
        if len(found) != len(images):
            raise UserError(
                f"the rendered row has {len(found)} image tokens for {len(images)} images; the model's chat template "
                "must write one for each image, and the text may hold none"
            )
        tokens = list(self.tokens)
        places = list(self.places)
        own = list(self.loss_mask)
        for at, image in zip(reversed(found), reversed(images), strict=True):
            tokens[at : at + 1] = image.tokens
            places[at : at + 1] = places[at : at + 1] * len(image.tokens)
            own[at : at + 1] = own[at : at + 1] * len(image.tokens)
        end = found[-1] + len(tokens) - len(self.tokens) + 1 if found else 0
        return Side(self.text, tokens, places, own, tuple(image.file for image in images), end, self.partial)


@dataclass(frozen=True)
class Encoded:
    index: int
    row: Row
    shape: Shape
    sides: tuple[Side, ...]
    dropped: str | None = None  # The reason.
    truncated: bool = False
    warnings: tuple[str, ...] = ()  # What the row has and the model does not get.


@contextmanager
def blaming(table: Table, index: int) -> Iterator[None]:
    try:
        yield
    except (UserError, UnicodeEncodeError) as error:
        raise UserError(one_line(f"{table.locate(index)}: {error}")) from error.__cause__


class Encoder:
    def __init__(self, table: Table, layout: Layout, field: str, chat: Chat, limits: Limits, prefix: str) -> None:
        self.table = table
        self.layout = layout
        self.field = field
        self.chat = chat
        self.limits = limits
        self.prefix = prefix
        self._learns = layout.use != "prompts"
        self._templated = Templated(chat)
        self._unseen = UnseenColumns(table.columns, layout, field)
        self._images = ImageReader(chat.processor, layout)
        if self._learns and not chat.tokenizer.is_fast:
            raise UserError("spec.model.name: its tokenizer cannot tell where a turn is; add a tokenizer.json")

    def encode(self, rows: Iterable[tuple[int, Row]]) -> Iterator[Encoded]:
        """In batches, which the tokenizer spreads over the cores."""
        for batch in _batches(self._render(index, row) for index, row in rows):
            texts = [start for each in batch for start in each.starts]
            no_template = not self.chat.has_template
            plain = [no_template or isinstance(side, Passage) for each in batch for side in each.shape.sides]
            tokens = iter(self.chat.encode_all(texts, plain=plain, places=self._learns))
            for each in batch:
                found = zip(each.texts, each.starts, islice(tokens, len(each.texts)), strict=True)
                sides = tuple(
                    Side(start, ids, places, _mask(places, spans), partial=len(start) < len(text))
                    for (text, spans), start, (ids, places) in found
                )
                if processor := self.chat.processor:
                    with blaming(self.table, each.index):
                        shown = zip(sides, each.images, strict=True)
                        sides = tuple(side.showing(images, processor.image_token_id) for side, images in shown)
                yield self._judged(each, sides)

    def _render(self, index: int, row: Row) -> "_Rendered":
        with blaming(self.table, index):
            shape = shape_of(row, self.layout, self.field, has_template=self.chat.has_template)
            shape, images = self._images.placed(shape, row, self.table.folder_of(index))
            texts = [self._text(side) for side in shape.sides]
            for text, _ in texts:
                text.encode()  # Names the fault of a lone surrogate, which the tokenizer would not.
        limit = max(self.limits.prompt.tokens, self.limits.whole.tokens if self._learns else 0)
        return _Rendered(index, row, shape, texts, [self.chat.enough_of(text, limit) for text, _ in texts], images)

    def _text(self, side: Conversation | Passage) -> tuple[str, list[Span]]:
        if isinstance(side, Passage):
            opened = self.chat.opened(side.text)
            text = self.chat.closed(opened)
            return text, [(len(opened) - len(side.text) + side.start, len(text.rstrip()))]
        chat = self.chat.with_arguments(side.template_arguments)
        if templated := self._templated.rendered(side):
            text, spans = templated
        elif self._learns:
            text, spans = Turns(chat).find(side.messages, side.tools, side.learned)
        else:
            text = chat.render(side.messages, generate=True, tools=side.tools)
            spans = []
        if side.tools and name_of(side.tools[0]) not in text:
            raise UserError("the model's chat template leaves the tools out; choose another model, or remove them")
        return text + self.prefix, spans

    def _judged(self, row: "_Rendered", sides: tuple[Side, ...]) -> Encoded:
        limits = self.limits
        dropped = row.shape.dropped
        truncated = False
        if not dropped and self._learns and not all(True in side.loss_mask or side.partial for side in sides):
            dropped = NO_REPLY
        if not dropped:
            prompt = max(side.prompt_length for side in sides)
            whole = max(len(side.tokens) for side in sides)
            if prompt > limits.prompt.tokens:
                dropped = self._overlong(row, sides, LONG_PROMPT, prompt, limits.prompt)
            elif self._learns and whole > limits.whole.tokens:
                kept = max(prompt, *(side.images_end for side in sides))
                if truncated := limits.overlong == "truncate" and kept < limits.whole.tokens:
                    sides = tuple(side.cut(limits.whole.tokens) for side in sides)
                else:
                    dropped = self._overlong(row, sides, LONG_WHOLE, whole, limits.whole)
        if (
            not dropped and len(sides) == 2 and sides[0].tokens == sides[1].tokens
        ):  # As they may be once cut or trimmed.
            dropped = EQUAL_SIDES
        return Encoded(row.index, row.row, row.shape, sides, dropped, truncated and not dropped, self._warnings(row))

    def _warnings(self, row: "_Rendered") -> tuple[str, ...]:
        if row.shape.dropped:
            return ()
        texts = [text for text, _ in row.texts]
        lines = [*row.shape.warnings, *self._unseen.warnings(row.row, texts, consumed_columns(row.row))]
        for side, text in zip(row.shape.sides, texts, strict=True):
            if isinstance(side, Conversation):
                lines += left_out_by_template(self.chat, side, text)
        return tuple(lines)

    def _overlong(self, row: "_Rendered", sides: tuple[Side, ...], reason: str, length: int, limit: Limit) -> str:
        if self.limits.overlong == "fail":
            count = f"at least {length}" if any(side.partial for side in sides) else length
            raise UserError(
                f"{self.table.locate(row.index)}: {reason}: it has {count} tokens, and {limit.field} allows "
                f"{limit.tokens}; change that, or set spec.data.overlong to drop"
            )
        return reason


@dataclass(frozen=True)
class _Rendered:
    index: int
    row: Row
    shape: Shape
    texts: list[tuple[str, list[Span]]]  # Each side's, with what is learned of it.
    starts: list[str]  # What is tokenized of each text, which is all of it unless it is huge.
    images: list[list[Image]]


def _batches(rows: Iterable[_Rendered]) -> Iterator[list[_Rendered]]:
    batch = []
    size = 0
    for row in rows:
        batch.append(row)
        size += sum(len(text) for text, _ in row.texts) + sum(len(each.file) for some in row.images for each in some)
        if len(batch) == _BATCH_ROWS or size >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    yield batch


def _mask(places: list[Span], spans: list[Span]) -> list[bool]:
    """A token is learned if any of it lies in a span. The first never is, since nothing comes before it."""
    own = [False] * len(places)
    for start, end in spans:
        first = max(1, bisect_right(places, start, key=lambda place: place[1]))
        last = bisect_left(places, end, key=lambda place: place[0])
        own[first:last] = [True] * (last - first)
    return own
