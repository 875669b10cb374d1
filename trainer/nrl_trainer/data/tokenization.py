"""Turns rows into tokens, and holds them to the limits on length."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice

from nrl_api.errors import UserError, one_line
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.data.chat.prerendered import PrerenderedPrompts
from nrl_trainer.data.chat.renderer import ChatRenderer, Span
from nrl_trainer.data.chat.turns import Turns
from nrl_trainer.data.columns.roles import ColumnRoles, DataUse
from nrl_trainer.data.conversations.images import ImageReader, RowImage
from nrl_trainer.data.conversations.row_parser import (
    EQUAL_SIDES,
    NO_REPLY,
    Conversation,
    ParsedRow,
    PlainText,
    consumed_columns,
    parse_row,
)
from nrl_trainer.data.conversations.tools import name_of
from nrl_trainer.data.row_warnings import UnseenColumns, left_out_by_template
from nrl_trainer.data.table import Row, Table
from nrl_trainer.samples import Completion, Images, Sample

LONG_PROMPT = "prompt too long"
LONG_WHOLE = "conversation too long"
_BATCH_ROWS = 512
_BATCH_CHARACTERS = 2**19


@dataclass(frozen=True)
class TokenLimit:
    tokens: int
    field: str  # That sets it.


@dataclass(frozen=True)
class LengthLimits:
    prompt: TokenLimit
    whole: TokenLimit
    overlong: str

    @classmethod
    def of(cls, spec: TrainingSpec, use: DataUse, context: int | None) -> "LengthLimits":
        data = spec.data
        prompts = [TokenLimit(data.max_prompt_tokens, "spec.data.maxPromptTokens")]
        wholes = [TokenLimit(data.max_tokens, "spec.data.maxTokens")]
        if use == "prompts":
            prompts.append(TokenLimit(spec.max_episode_tokens - 1, "spec.data.maxTokens"))
        if context:
            wholes.append(TokenLimit(context, "spec.model.name"))
            if use == "prompts":
                prompts.append(TokenLimit(context - spec.rollout.max_new_tokens, "spec.rollout.maxNewTokens"))
        prompt, whole = (min(limits, key=lambda limit: limit.tokens) for limits in (prompts, wholes))
        return cls(prompt, whole, data.overlong)


@dataclass(frozen=True)
class TokenizedSequence:
    text: str
    tokens: list[int]
    offsets: list[Span]  # Of the tokens in the text. A prompt has neither these nor the next.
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

    def cut(self, length: int) -> "TokenizedSequence":
        text = self.text[: self.offsets[length - 1][1]] if length < len(self.tokens) else self.text
        return replace(
            self,
            text=text,
            tokens=self.tokens[:length],
            offsets=self.offsets[:length],
            loss_mask=self.loss_mask[:length],
        )

    def showing(self, images: list[RowImage], placeholder: int) -> "TokenizedSequence":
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
        offsets = list(self.offsets)
        own = list(self.loss_mask)
        for at, image in zip(reversed(found), reversed(images), strict=True):
            tokens[at : at + 1] = image.tokens
            offsets[at : at + 1] = offsets[at : at + 1] * len(image.tokens)
            own[at : at + 1] = own[at : at + 1] * len(image.tokens)
        end = found[-1] + len(tokens) - len(self.tokens) + 1 if found else 0
        return TokenizedSequence(
            self.text, tokens, offsets, own, tuple(image.file for image in images), end, self.partial
        )


@dataclass(frozen=True)
class TokenizedRow:
    index: int
    row: Row
    shape: ParsedRow
    sequences: tuple[TokenizedSequence, ...]
    dropped: str | None = None  # The reason.
    truncated: bool = False
    warnings: tuple[str, ...] = ()  # What the row has and the model does not get.


@contextmanager
def locating_errors(table: Table, index: int) -> Iterator[None]:
    try:
        yield
    except (UserError, UnicodeEncodeError) as error:
        raise UserError(one_line(f"{table.locate(index)}: {error}")) from error.__cause__


class RowTokenizer:
    def __init__(
        self, table: Table, roles: ColumnRoles, field: str, chat: ChatRenderer, limits: LengthLimits, prefix: str
    ) -> None:
        self.table = table
        self.roles = roles
        self.field = field
        self.chat = chat
        self.limits = limits
        self.prefix = prefix
        self._learns = roles.use != "prompts"
        self._templated = PrerenderedPrompts(chat)
        self._unseen = UnseenColumns(table.columns, roles, field)
        self._images = ImageReader(chat.processor, roles)
        if self._learns and not chat.tokenizer.is_fast:
            raise UserError("spec.model.name: its tokenizer cannot tell where a turn is; add a tokenizer.json")

    def encode(self, rows: Iterable[tuple[int, Row]]) -> Iterator[TokenizedRow]:
        """In batches, which the tokenizer spreads over the cores."""
        for batch in _batches(self._render(index, row) for index, row in rows):
            texts = [start for each in batch for start in each.starts]
            no_template = not self.chat.has_template
            plain = [no_template or isinstance(side, PlainText) for each in batch for side in each.shape.sequences]
            tokens = iter(self.chat.encode_all(texts, plain=plain, places=self._learns))
            for each in batch:
                found = zip(each.texts, each.starts, islice(tokens, len(each.texts)), strict=True)
                sequences = tuple(
                    TokenizedSequence(start, ids, offsets, _mask(offsets, spans), partial=len(start) < len(text))
                    for (text, spans), start, (ids, offsets) in found
                )
                if processor := self.chat.processor:
                    with locating_errors(self.table, each.index):
                        shown = zip(sequences, each.images, strict=True)
                        sequences = tuple(side.showing(images, processor.image_token_id) for side, images in shown)
                yield self._judged(each, sequences)

    def _render(self, index: int, row: Row) -> "_Rendered":
        with locating_errors(self.table, index):
            shape = parse_row(row, self.roles, self.field, has_template=self.chat.has_template)
            shape, images = self._images.placed(shape, row, self.table.folder_of(index))
            texts = [self._text(side) for side in shape.sequences]
            for text, _ in texts:
                text.encode()  # Names the fault of a lone surrogate, which the tokenizer would not.
        limit = max(self.limits.prompt.tokens, self.limits.whole.tokens if self._learns else 0)
        return _Rendered(
            index, row, shape, texts, [self.chat.truncate_if_huge(text, limit) for text, _ in texts], images
        )

    def _text(self, side: Conversation | PlainText) -> tuple[str, list[Span]]:
        if isinstance(side, PlainText):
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

    def _judged(self, row: "_Rendered", sequences: tuple[TokenizedSequence, ...]) -> TokenizedRow:
        limits = self.limits
        dropped = row.shape.dropped
        truncated = False
        if not dropped and self._learns and not all(True in side.loss_mask or side.partial for side in sequences):
            dropped = NO_REPLY
        if not dropped:
            prompt = max(side.prompt_length for side in sequences)
            whole = max(len(side.tokens) for side in sequences)
            if prompt > limits.prompt.tokens:
                dropped = self._overlong(row, sequences, LONG_PROMPT, prompt, limits.prompt)
            elif self._learns and whole > limits.whole.tokens:
                kept = max(prompt, *(side.images_end for side in sequences))
                if truncated := limits.overlong == "truncate" and kept < limits.whole.tokens:
                    sequences = tuple(side.cut(limits.whole.tokens) for side in sequences)
                else:
                    dropped = self._overlong(row, sequences, LONG_WHOLE, whole, limits.whole)
        if (
            not dropped and len(sequences) == 2 and sequences[0].tokens == sequences[1].tokens
        ):  # As they may be once cut or trimmed.
            dropped = EQUAL_SIDES
        return TokenizedRow(
            row.index, row.row, row.shape, sequences, dropped, truncated and not dropped, self._warnings(row)
        )

    def _warnings(self, row: "_Rendered") -> tuple[str, ...]:
        if row.shape.dropped:
            return ()
        texts = [text for text, _ in row.texts]
        lines = [*row.shape.warnings, *self._unseen.warnings(row.row, texts, consumed_columns(row.row))]
        for side, text in zip(row.shape.sequences, texts, strict=True):
            if isinstance(side, Conversation):
                lines += left_out_by_template(self.chat, side, text)
        return tuple(lines)

    def _overlong(
        self, row: "_Rendered", sequences: tuple[TokenizedSequence, ...], reason: str, length: int, limit: TokenLimit
    ) -> str:
        if self.limits.overlong == "fail":
            count = f"at least {length}" if any(side.partial for side in sequences) else length
            raise UserError(
                f"{self.table.locate(row.index)}: {reason}: it has {count} tokens, and {limit.field} allows "
                f"{limit.tokens}; change that, or set spec.data.overlong to drop"
            )
        return reason


@dataclass(frozen=True)
class _Rendered:
    index: int
    row: Row
    shape: ParsedRow
    texts: list[tuple[str, list[Span]]]  # Each side's, with what is learned of it.
    starts: list[str]  # What is tokenized of each text, which is all of it unless it is huge.
    images: list[list[RowImage]]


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


def _mask(offsets: list[Span], spans: list[Span]) -> list[bool]:
    """A token is learned if any of it lies in a span. The first never is, since nothing comes before it."""
    own = [False] * len(offsets)
    for start, end in spans:
        first = max(1, bisect_right(offsets, start, key=lambda place: place[1]))
        last = bisect_left(offsets, end, key=lambda place: place[0])
        own[first:last] = [True] * (last - first)
    return own
