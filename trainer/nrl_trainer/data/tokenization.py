"""Turns rows into tokens and a `loss_mask`, and holds them to the limits on length.

row ─► _render: parse into messages, attach images, apply the chat template ─► text, and the spans to learn
    ─► ChatRenderer.encode_batch: the tokenizer, many rows at a time        ─► tokens, and their offsets
    ─► _loss_mask, and each image's tokens                                  ─► TokenizedSequence
    ─► _apply_limits: keep, truncate or drop                                ─► TokenizedRow
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.chat.prerendered import PrerenderedPrompts
from nrl_trainer.data.chat.renderer import ChatRenderer, Span
from nrl_trainer.data.chat.turns import render_with_loss_spans
from nrl_trainer.data.columns.roles import ColumnRoles
from nrl_trainer.data.conversations.images import ImageReader, RowImage
from nrl_trainer.data.conversations.row_parser import (
    EQUAL_SIDES,
    NO_COMPLETION,
    Conversation,
    ParsedRow,
    PlainText,
    other_used_columns,
    parse_row,
)
from nrl_trainer.data.conversations.tools import tool_name
from nrl_trainer.data.row_warnings import UnusedColumns, template_omissions
from nrl_trainer.data.table import Row, Table
from nrl_trainer.data.token_limits import TokenLimit, TokenLimits
from nrl_trainer.samples import Completion, Images, Sample

# These are reasons for dropping a row, besides those of `parse_row`.
PROMPT_TOO_LONG = "prompt too long"
CONVERSATION_TOO_LONG = "conversation too long"

_BATCH_ROWS = 512
_BATCH_CHARACTERS = 2**19


@dataclass(frozen=True)
class TokenizedSequence:
    """The tokens of a prompt, of a demonstration, or of one side of a pair."""

    text: str
    tokens: list[int]
    offsets: list[Span]  # Where each token is in the text. An RL prompt has neither these nor a `loss_mask`.
    loss_mask: list[bool]
    images: Images = ()
    images_end: int = 0  # The sequence cannot be truncated before this token.
    partial: bool = False  # Whether only the start of the text was tokenized, since that is past the limits already.

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the first that is learned."""
        return self.loss_mask.index(True) if True in self.loss_mask else len(self.tokens)

    def as_sample(self) -> Sample:
        start = self.prompt_length
        completion = Completion(self.tokens[start:], [], loss_mask=self.loss_mask[start:])
        return Sample(self.tokens[:start], completion, self.images)

    def truncate(self, length: int) -> "TokenizedSequence":
        if length >= len(self.tokens):
            return self
        _, text_end = self.offsets[length - 1]
        return replace(
            self,
            text=self.text[:text_end],
            tokens=self.tokens[:length],
            offsets=self.offsets[:length],
            loss_mask=self.loss_mask[:length],
        )

    def expand_images(self, images: list[RowImage], placeholder: int) -> "TokenizedSequence":
        """Returns the sequence with each image's tokens in place of its placeholder."""
        positions = [position for position, token in enumerate(self.tokens) if token == placeholder]
        if self.partial and len(positions) < len(images):
            # The other images are past the limits, so the sequence cannot be truncated at all.
            expanded = self.expand_images(images[: len(positions)], placeholder)
            return replace(expanded, images_end=len(expanded.tokens))
        if len(positions) != len(images):
            raise UserError(
                f"the rendered row has {len(positions)} image tokens for {len(images)} images; the model's chat "
                "template must write one for each image, and the text may hold none"
            )
        tokens = list(self.tokens)
        offsets = list(self.offsets)
        loss_mask = list(self.loss_mask)
        for position, image in zip(reversed(positions), reversed(images), strict=True):
            slot = slice(position, position + 1)
            tokens[slot] = image.tokens
            offsets[slot] = offsets[slot] * len(image.tokens)
            loss_mask[slot] = loss_mask[slot] * len(image.tokens)
        added_tokens = len(tokens) - len(self.tokens)
        return replace(
            self,
            tokens=tokens,
            offsets=offsets,
            loss_mask=loss_mask,
            images=tuple(image.file for image in images),
            images_end=positions[-1] + added_tokens + 1 if positions else 0,
        )


@dataclass(frozen=True)
class TokenizedRow:
    """A row with its tokens, and whether it is used."""

    index: int  # In its table.
    row: Row
    parsed: ParsedRow
    sequences: tuple[TokenizedSequence, ...]  # A pair has two, the chosen first. Other rows have one.
    dropped: str | None = None  # The reason, if the row is not used.
    truncated: bool = False
    warnings: tuple[str, ...] = ()  # What the row has and the model does not get.


@dataclass(frozen=True)
class _RenderedSequence:
    text: str
    loss_spans: list[Span]
    text_to_tokenize: str  # It is all of `text`, unless that is huge.
    is_plain: bool  # Whether it came through no chat template.


@dataclass(frozen=True)
class _RenderedRow:
    index: int
    row: Row
    parsed: ParsedRow
    sequences: list[_RenderedSequence]
    images: list[RowImage]


class RowTokenizer:
    """Tokenizes the rows of one data set, which is `spec.data.<field>`."""

    def __init__(
        self,
        table: Table,
        roles: ColumnRoles,
        field: str,
        chat: ChatRenderer,
        limits: TokenLimits,
        prefix: str,
        image_refusal: str | None = None,
    ) -> None:
        """`prefix` is `spec.data.replyPrefix`, the text with which each completion is made to begin.

        `image_refusal` says why this run takes no images, if that is not because of its model.
        """
        self.table = table
        self.roles = roles
        self.field = field
        self.chat = chat
        self.limits = limits
        self.prefix = prefix
        self.image_refusal = image_refusal
        self._is_supervised = roles.use != "prompts"
        self._prerendered = PrerenderedPrompts(chat)
        self._unused_columns = UnusedColumns(table.columns, roles, field)
        self._image_reader = ImageReader(chat.processor, roles, image_refusal)
        if self._is_supervised and not chat.tokenizer.is_fast:
            raise UserError("spec.model.name: its tokenizer cannot tell where a turn is; add a tokenizer.json")

    def tokenize(self, rows: Iterable[tuple[int, Row]]) -> Iterator[TokenizedRow]:
        """Tokenizes rows, each given with its index. It makes batches, which the tokenizer spreads over cores."""
        for batch in _batches(self._render(index, row) for index, row in rows):
            batch_sequences = [sequence for rendered in batch for sequence in rendered.sequences]
            encodings = iter(
                self.chat.encode_batch(
                    [sequence.text_to_tokenize for sequence in batch_sequences],
                    is_plain=[sequence.is_plain for sequence in batch_sequences],
                    with_offsets=self._is_supervised,
                )
            )
            for rendered in batch:
                sequences = []
                for sequence in rendered.sequences:
                    tokens, offsets = next(encodings)
                    sequences.append(self._build_sequence(rendered, sequence, tokens, offsets))
                yield self._apply_limits(rendered, tuple(sequences))

    def _render(self, index: int, row: Row) -> _RenderedRow:
        with locating_errors(self.table, index):
            parsed = parse_row(row, self.roles, self.field, has_template=self.chat.has_template)
            parsed, images = self._image_reader.attach(parsed, row, self.table.folder_of(index))
            texts_and_spans = [self._render_text(sequence) for sequence in parsed.sequences]
            for text, _ in texts_and_spans:
                text.encode()  # This names the fault of a lone surrogate, which the tokenizer would not.
        max_tokens = max(self.limits.prompt.tokens, self.limits.total.tokens if self._is_supervised else 0)
        sequences = [
            _RenderedSequence(
                text,
                loss_spans,
                text_to_tokenize=self.chat.truncate_if_huge(text, max_tokens),
                is_plain=not self.chat.has_template or isinstance(sequence, PlainText),
            )
            for sequence, (text, loss_spans) in zip(parsed.sequences, texts_and_spans, strict=True)
        ]
        return _RenderedRow(index, row, parsed, sequences, images)

    def _render_text(self, sequence: Conversation | PlainText) -> tuple[str, list[Span]]:
        """Returns the text that the model sees, and the spans of it that are learned."""
        if isinstance(sequence, PlainText):
            text = self.chat.with_bos(sequence.text)
            bos_length = len(text) - len(sequence.text)
            text = self.chat.with_eos(text)
            return text, [(bos_length + sequence.learned_from, len(text.rstrip()))]
        chat = self.chat.with_arguments(sequence.template_arguments)
        if prerendered := self._prerendered.render(sequence):
            text, loss_spans = prerendered
        elif self._is_supervised:
            text, loss_spans = render_with_loss_spans(chat, sequence.messages, sequence.tools, sequence.learned_turns)
        else:
            text = chat.render(sequence.messages, generate=True, tools=sequence.tools)
            loss_spans = []
        if sequence.tools and tool_name(sequence.tools[0]) not in text:
            raise UserError("the model's chat template leaves the tools out; choose another model, or remove them")
        return text + self.prefix, loss_spans

    def _build_sequence(
        self, row: _RenderedRow, rendered: _RenderedSequence, tokens: list[int], offsets: list[Span]
    ) -> TokenizedSequence:
        sequence = TokenizedSequence(
            text=rendered.text_to_tokenize,
            tokens=tokens,
            offsets=offsets,
            loss_mask=_loss_mask(offsets, rendered.loss_spans),
            partial=len(rendered.text_to_tokenize) < len(rendered.text),
        )
        if not self.chat.processor:
            return sequence
        with locating_errors(self.table, row.index):
            return sequence.expand_images(row.images, self.chat.processor.image_token_id)

    def _apply_limits(self, row: _RenderedRow, sequences: tuple[TokenizedSequence, ...]) -> TokenizedRow:
        """Decides whether the row is kept as it is, truncated or dropped."""
        result = TokenizedRow(
            row.index,
            row.row,
            row.parsed,
            sequences,
            dropped=row.parsed.dropped,
            truncated=False,
            warnings=self._warnings(row),
        )
        if result.dropped:
            return result
        if self._is_supervised and not all(True in sequence.loss_mask or sequence.partial for sequence in sequences):
            return replace(result, dropped=NO_COMPLETION)

        limits = self.limits
        if limits.overlong == "truncate-left" and (count := self._excess_at_start(sequences)):
            sequences = tuple(self._without_first(sequence, count) for sequence in sequences)
            result = replace(result, sequences=sequences, truncated=True)
        prompt_length = max(sequence.prompt_length for sequence in sequences)
        total_length = max(len(sequence.tokens) for sequence in sequences)
        if prompt_length > limits.prompt.tokens:
            return self._drop_or_fail(result, PROMPT_TOO_LONG, prompt_length, limits.prompt)
        if self._is_supervised and total_length > limits.total.tokens:
            untruncatable_length = max(prompt_length, *(sequence.images_end for sequence in sequences))
            if limits.overlong != "truncate" or untruncatable_length >= limits.total.tokens:
                return self._drop_or_fail(result, CONVERSATION_TOO_LONG, total_length, limits.total)
            sequences = tuple(sequence.truncate(limits.total.tokens) for sequence in sequences)
            result = replace(result, sequences=sequences, truncated=True)

        # The sides of a pair may become equal by truncation, or when the template trims them.
        if len(sequences) == 2 and sequences[0].tokens == sequences[1].tokens:
            return replace(result, dropped=EQUAL_SIDES, truncated=False)
        return result

    def _excess_at_start(self, sequences: tuple[TokenizedSequence, ...]) -> int:
        """Returns how many first tokens must go for the row to fit, or 0 if none must or that cannot make it fit."""
        if any(sequence.images or sequence.partial for sequence in sequences):
            return 0
        prompt_lengths = [sequence.prompt_length for sequence in sequences]
        excess = max(prompt_lengths) - self.limits.prompt.tokens
        if self._is_supervised:
            excess = max(excess, *(len(sequence.tokens) - self.limits.total.tokens for sequence in sequences))
        return excess if 0 < excess < min(prompt_lengths) else 0

    def _without_first(self, sequence: TokenizedSequence, count: int) -> TokenizedSequence:
        if sequence.offsets:
            text_start, _ = sequence.offsets[count]
            text = sequence.text[text_start:]
        else:
            text_start = 0
            text = self.chat.tokenizer.decode(sequence.tokens[count:])
        offsets = [(start - text_start, end - text_start) for start, end in sequence.offsets[count:]]
        return TokenizedSequence(text, sequence.tokens[count:], offsets, sequence.loss_mask[count:])

    def _drop_or_fail(self, row: TokenizedRow, reason: str, length: int, limit: TokenLimit) -> TokenizedRow:
        if self.limits.overlong != "fail":
            return replace(row, dropped=reason)
        count = f"at least {length}" if any(sequence.partial for sequence in row.sequences) else length
        raise UserError(
            f"{self.table.locate(row.index)}: {reason}: it has {count} tokens, and {limit.field} allows "
            f"{limit.tokens}; change that, or set spec.data.overlong to drop"
        )

    def _warnings(self, row: _RenderedRow) -> tuple[str, ...]:
        if row.parsed.dropped:
            return ()
        texts = [sequence.text for sequence in row.sequences]
        warnings = [*row.parsed.warnings, *self._unused_columns.warnings(row.row, texts, other_used_columns(row.row))]
        for sequence, text in zip(row.parsed.sequences, texts, strict=True):
            if isinstance(sequence, Conversation):
                warnings += template_omissions(self.chat, sequence, text)
        return tuple(warnings)


@contextmanager
def locating_errors(table: Table, index: int) -> Iterator[None]:
    """Puts the file and the line of a row before the message of an error about it."""
    try:
        yield
    except (UserError, UnicodeEncodeError) as error:
        raise UserError(one_line(f"{table.locate(index)}: {error}")) from error.__cause__


def _batches(rows: Iterable[_RenderedRow]) -> Iterator[list[_RenderedRow]]:
    batch = []
    size = 0
    for row in rows:
        batch.append(row)
        image_bytes = sum(len(image.file) for image in row.images)
        size += sum(len(sequence.text) + image_bytes for sequence in row.sequences)
        if len(batch) == _BATCH_ROWS or size >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    yield batch


def _loss_mask(offsets: list[Span], loss_spans: list[Span]) -> list[bool]:
    """Sets each token of which any part lies in a span. The first token is never set, since nothing comes before it."""
    loss_mask = [False] * len(offsets)
    for start, end in loss_spans:
        first = max(1, bisect_right(offsets, start, key=lambda offset: offset[1]))
        last = bisect_left(offsets, end, key=lambda offset: offset[0])
        loss_mask[first:last] = [True] * (last - first)
    return loss_mask
