"""Puts a row's images in their places among its messages, and finds the tokens that stand for them."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_trainer.data import image_files
from nrl_trainer.data.columns import Layout
from nrl_trainer.data.content_parts import IMAGE, SHOWN
from nrl_trainer.data.conversations import Conversation, Passage, Shape, shape_of
from nrl_trainer.data.table import Row, Table
from nrl_trainer.data.values import parsed
from nrl_trainer.experience import Messages
from nrl_trainer.models import vision

_WAY_OUT = "remove them, or choose a vision-language model"


@dataclass(frozen=True)
class Image:
    file: bytes
    tokens: list[int]  # They take the place of the one placeholder that the chat template writes.


class ImageReader:
    def __init__(self, processor: Any, layout: Layout) -> None:
        """Without a `processor`, it refuses the rows that have images."""
        self._processor = processor
        self._layout = layout
        self._tokens: dict[object, list[int]] = {}  # By the number of patches.

    def placed(self, shape: Shape, row: Row, folder: Path | None) -> tuple[Shape, list[list[Image]]]:
        """The shape with a mark for each image, and the images of each side."""
        if not self._processor:
            self._require_none(shape, row)
        if not self._processor or not shape.sides:
            return shape, [[] for _ in shape.sides]
        column = _column(row, self._layout)
        sides, sources = zip(*(_marked(side, column) for side in shape.sides), strict=True)
        images = [[self._read(source, at, folder) for at, source in enumerate(sources[0], 1)]]
        if any(other != sources[0] for other in sources):
            raise UserError("the two sides show different images; give both the same")
        content = shape.content if isinstance(shape.content, str) else [_bare(each) for each in shape.content]
        return replace(shape, sides=sides, content=content), images * len(sides)

    def _read(self, source: Any, number: int, folder: Path | None) -> Image:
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
        return Image(file, self._tokens[patches])

    def _require_none(self, shape: Shape, row: Row) -> None:
        """A column that merely has the usual name may hold anything else."""
        name = self._layout.images
        column = []
        with suppress(UserError):
            column = _column(row, self._layout)
        if any(map(image_files.is_surely_an_image, column)) or (column and self._layout.named_images):
            raise UserError(f"the column {name} holds images, but the model takes only text; {_WAY_OUT}")
        if any(SHOWN in each for side in shape.sides if isinstance(side, Conversation) for each in side.messages):
            raise UserError(f"a message has an image, but the model takes only text; {_WAY_OUT}")


def with_image_files(table: Table, layout: Layout, field: str) -> Table:
    """Its fingerprint and its key then cover the files that its rows name. That takes reading them all."""
    digest = hashlib.sha256()
    for index, row in enumerate(table.rows):
        with suppress(UserError):  # The survey names the row.
            for side in shape_of(row, layout, field, has_template=True).sides[:1]:
                for path in filter(image_files.is_path, _marked(side, _column(row, layout))[1]):
                    digest.update(hashlib.sha256(image_files.read(path, table.folder_of(index))).digest())
    files = digest.hexdigest()
    return replace(table, fingerprint=table.fingerprint + files, quick_key=table.quick_key + files)


def _column(row: Row, layout: Layout) -> list[Any]:
    cell = row[layout.images] if layout.images else None
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) and cell.rstrip().endswith(("]", "}")):
        cell = parsed(cell, str(layout.images))
    sources = map(image_files.source_of, cell if isinstance(cell, list) else [cell])
    return [source for source in sources if source not in (None, "")]


def _marked(side: Conversation | Passage, column: list[Any]) -> tuple[Conversation | Passage, list[Any]]:
    """With the source of each mark. What the assistant says is only ever text."""
    if isinstance(side, Passage):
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
