"""Puts a row's images in their places among its messages, and finds the tokens that stand for them."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.columns.roles import ColumnRoles
from nrl_trainer.data.conversations import image_files
from nrl_trainer.data.conversations.content_parts import IMAGE, SHOWN
from nrl_trainer.data.conversations.row_parser import Conversation, ParsedRow, PlainText, parse_row
from nrl_trainer.data.table import Row, Table
from nrl_trainer.data.values import parsed
from nrl_trainer.experience import Messages
from nrl_trainer.models import vision

_WAY_OUT = "remove them, or choose a vision-language model"


@dataclass(frozen=True)
class RowImage:
    file: bytes
    tokens: list[int]  # They take the place of the one placeholder that the chat template writes.


class ImageReader:
    def __init__(self, processor: Any, roles: ColumnRoles) -> None:
        """Without a `processor`, it refuses the rows that have images."""
        self._processor = processor
        self._layout = roles
        self._tokens: dict[object, list[int]] = {}  # By the number of patches.

    def placed(self, shape: ParsedRow, row: Row, folder: Path | None) -> tuple[ParsedRow, list[list[RowImage]]]:
        """The shape with a mark for each image, and the images of each side."""
        if not self._processor:
            self._require_none(shape, row)
        if not self._processor or not shape.sequences:
            return shape, [[] for _ in shape.sequences]
        column = _column(row, self._layout)
        sequences, sources = zip(*(_marked(side, column) for side in shape.sequences), strict=True)
        images = [[self._read(source, at, folder) for at, source in enumerate(sources[0], 1)]]
        if any(other != sources[0] for other in sources):
            raise UserError("the two sides show different images; give both the same")
        content = shape.content if isinstance(shape.content, str) else [_bare(each) for each in shape.content]
        return replace(shape, sequences=sequences, content=content), images * len(sequences)

    def _read(self, source: Any, number: int, folder: Path | None) -> RowImage:
        try:
            picture = vision.decode_image(file := image_files.read(source, folder))
            patches = self._processor.image_processor.get_number_of_image_patches(picture.height, picture.width, {})
            if patches not in self._tokens:
                self._tokens[patches] = vision.process_image(self._processor, picture)[0]
        except UserError as error:
            raise UserError(f"{image_files.name_of(source, number)} {error}") from error.__cause__
        except (ValueError, ZeroDivisionError) as error:
            raise UserError(
                one_line(f"the model does not take {image_files.name_of(source, number)}: {error}")
            ) from None
        return RowImage(file, self._tokens[patches])

    def _require_none(self, shape: ParsedRow, row: Row) -> None:
        """A column that merely has the usual name may hold anything else."""
        name = self._layout.images
        column = []
        with suppress(UserError):
            column = _column(row, self._layout)
        if any(map(image_files.is_surely_an_image, column)) or (column and self._layout.named_images):
            raise UserError(f"the column {name} holds images, but the model takes only text; {_WAY_OUT}")
        if any(SHOWN in each for side in shape.sequences if isinstance(side, Conversation) for each in side.messages):
            raise UserError(f"a message has an image, but the model takes only text; {_WAY_OUT}")


def with_image_fingerprints(table: Table, roles: ColumnRoles, field: str) -> Table:
    """Its fingerprint and its key then cover the files that its rows name. That takes reading them all."""
    digest = hashlib.sha256()
    for index, row in enumerate(table.rows):
        with suppress(UserError):  # The survey names the row.
            for side in parse_row(row, roles, field, has_template=True).sequences[:1]:
                for path in filter(image_files.is_path, _marked(side, _column(row, roles))[1]):
                    digest.update(hashlib.sha256(image_files.read(path, table.folder_of(index))).digest())
    files = digest.hexdigest()
    return replace(table, fingerprint=table.fingerprint + files, quick_key=table.quick_key + files)


def _column(row: Row, roles: ColumnRoles) -> list[Any]:
    cell = row[roles.images] if roles.images else None
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) and cell.rstrip().endswith(("]", "}")):
        cell = parsed(cell, str(roles.images))
    sources = map(image_files.source_of, cell if isinstance(cell, list) else [cell])
    return [source for source in sources if source not in (None, "")]


def _marked(side: Conversation | PlainText, column: list[Any]) -> tuple[Conversation | PlainText, list[Any]]:
    """With the source of each mark. What the assistant says is only ever text."""
    if isinstance(side, PlainText):
        if column:
            raise UserError("images need a prompt and a reply, and this row is plain text")
        return side, []
    messages: Messages = []
    for each in side.messages:
        if SHOWN in each and each["role"] == "assistant":
            raise UserError("the assistant's message has an image, which a model cannot learn to write")
        marks = each["content"].count(IMAGE) * (each["role"] != "assistant")
        messages.append({SHOWN: [None] * marks} | each if marks else each)
    if column and not any(SHOWN in each for each in messages):
        at = next((at for at, each in enumerate(messages) if each["role"] == "user"), 0)
        messages[at] = messages[at] | {SHOWN: column, "content": IMAGE * len(column) + messages[at]["content"]}
        column = []
    given = [image_files.source_of(part) for each in messages for part in each.get(SHOWN, ())]
    if (marks := given.count(None)) != len(column):
        raise UserError(f"the row has {len(column)} images for {marks} {IMAGE} marks; give a mark for each, or none")
    if len(given) > vision.MAX_IMAGES:
        raise UserError(f"the row has {len(given)} images, and the limit is {vision.MAX_IMAGES}")
    rest = iter(column)
    return replace(side, messages=messages), [next(rest) if source is None else source for source in given]


def _bare(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key != SHOWN}
