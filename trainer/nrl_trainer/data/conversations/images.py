"""Puts a row's images in their places among its messages, and finds the tokens that stand for them."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.columns.roles import ColumnRoles
from nrl_trainer.data.conversations import image_files
from nrl_trainer.data.conversations.content_parts import IMAGE_MARK, IMAGES_KEY
from nrl_trainer.data.conversations.row_parser import Conversation, ParsedRow, PlainText, parse_row
from nrl_trainer.data.table import Row, Table
from nrl_trainer.data.values import parse_json
from nrl_trainer.experience import Messages
from nrl_trainer.models import vision

_TEXT_MODEL_HINT = "remove them, or choose a vision-language model"


@dataclass(frozen=True)
class RowImage:
    """An image of a row, as the bytes of its file and as the tokens that stand for it."""

    file: bytes
    tokens: list[int]  # They take the place of the one placeholder that the chat template writes.


class ImageReader:
    """Reads the images of one data set's rows. Without a `processor`, it refuses the rows that have images."""

    def __init__(self, processor: Any, roles: ColumnRoles, refusal: str | None = None) -> None:
        """With a `refusal`, that is the error for a row with images, although the model takes them."""
        self._processor = processor
        self._refusal = refusal
        self._roles = roles
        self._tokens_by_patch_count: dict[object, list[int]] = {}

    def attach(self, parsed: ParsedRow, row: Row, folder: Path | None) -> tuple[ParsedRow, list[RowImage]]:
        """Returns the parsed row with a mark for each image, and the images, which all its sequences share."""
        if not self._processor:
            self._require_no_images(parsed, row)
        if not self._processor or not parsed.sequences:
            return parsed, []
        column_sources = _sources_in_column(row, self._roles)
        sequences, sources = zip(
            *(_mark_images(sequence, column_sources) for sequence in parsed.sequences), strict=True
        )
        if self._refusal and any(sources):
            raise UserError(self._refusal)
        images = [self._read(source, number, folder) for number, source in enumerate(sources[0], 1)]
        if any(other != sources[0] for other in sources):
            raise UserError("the two sides show different images; give both the same")
        content = parsed.content if isinstance(parsed.content, str) else list(map(_without_images, parsed.content))
        return replace(parsed, sequences=sequences, content=content), images

    def _read(self, source: Any, number: int, folder: Path | None) -> RowImage:
        try:
            file = image_files.read(source, folder)
            picture = vision.decode_image(file)
            patch_count = vision.patch_count(self._processor, picture)
            if patch_count not in self._tokens_by_patch_count:
                self._tokens_by_patch_count[patch_count] = vision.process_image(self._processor, picture)[0]
        except UserError as error:
            raise UserError(f"{image_files.describe(source, number)} {error}") from error.__cause__
        except (ValueError, ZeroDivisionError) as error:
            name = image_files.describe(source, number)
            raise UserError(one_line(f"the model does not take {name}: {error}")) from None
        return RowImage(file, self._tokens_by_patch_count[patch_count])

    def _require_no_images(self, parsed: ParsedRow, row: Row) -> None:
        sources = []
        with suppress(UserError):
            sources = _sources_in_column(row, self._roles)
        # A column that merely has the usual name may hold anything else.
        if any(map(image_files.is_surely_an_image, sources)) or (sources and self._roles.images_are_explicit):
            raise UserError(
                f"the column {self._roles.images} holds images, but the model takes only text; {_TEXT_MODEL_HINT}"
            )
        if any(IMAGES_KEY in message for message in parsed.messages):
            raise UserError(f"a message has an image, but the model takes only text; {_TEXT_MODEL_HINT}")


def with_image_fingerprints(table: Table, roles: ColumnRoles, field: str) -> Table:
    """Returns the table with a fingerprint and a cache key that cover the image files too. It reads them all."""
    digest = hashlib.sha256()
    for index, row in enumerate(table.rows):
        with suppress(UserError):  # Validation will name the row.
            sequences = parse_row(row, roles, field, has_template=True).sequences
            if not sequences:
                continue
            _, sources = _mark_images(sequences[0], _sources_in_column(row, roles))
            for path in filter(image_files.is_path, sources):
                digest.update(hashlib.sha256(image_files.read(path, table.folder_of(index))).digest())
    files_digest = digest.hexdigest()
    return replace(table, fingerprint=table.fingerprint + files_digest, cache_key=table.cache_key + files_digest)


def _sources_in_column(row: Row, roles: ColumnRoles) -> list[Any]:
    if not roles.images:
        return []
    cell = row[roles.images]
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) and cell.rstrip().endswith(("]", "}")):
        cell = parse_json(cell, roles.images)
    sources = map(image_files.source_of, cell if isinstance(cell, list) else [cell])
    return [source for source in sources if source not in (None, "")]


def _mark_images(
    sequence: Conversation | PlainText, column_sources: list[Any]
) -> tuple[Conversation | PlainText, list[Any]]:
    """Returns the sequence with a mark for each image, and the source of each mark.

    The column's images fill the marks that have no source. Without any marks, they begin the user's message.
    """
    if isinstance(sequence, PlainText):
        if column_sources:
            raise UserError("images need a prompt and a completion, and this row is plain text")
        return sequence, []
    messages: Messages = list(map(_with_images_key, sequence.messages))
    if column_sources and not any(IMAGES_KEY in message for message in messages):
        index = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        content = IMAGE_MARK * len(column_sources) + messages[index]["content"]
        messages[index] = messages[index] | {IMAGES_KEY: column_sources, "content": content}
        column_sources = []

    sources = [image_files.source_of(part) for message in messages for part in message.get(IMAGES_KEY, ())]
    empty_marks = sources.count(None)
    if empty_marks != len(column_sources):
        raise UserError(
            f"the row has {len(column_sources)} images for {empty_marks} {IMAGE_MARK} marks; "
            "give a mark for each, or none"
        )
    if len(sources) > vision.MAX_IMAGES:
        raise UserError(f"the row has {len(sources)} images, and the limit is {vision.MAX_IMAGES}")
    unplaced = iter(column_sources)
    return replace(sequence, messages=messages), [next(unplaced) if source is None else source for source in sources]


def _with_images_key(message: dict[str, Any]) -> dict[str, Any]:
    """Notes the marks in a message's text as images that have no source yet. What the assistant says is only text."""
    if message["role"] == "assistant":
        if IMAGES_KEY in message:
            raise UserError("the assistant's message has an image, which a model cannot learn to write")
        return message
    mark_count = message["content"].count(IMAGE_MARK)
    return {IMAGES_KEY: [None] * mark_count} | message if mark_count else message


def _without_images(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key != IMAGES_KEY}
