"""Reads the flags with which data leaves a turn or a row out of the loss."""

from typing import Any

from nrl_trainer.data.table import Row
from nrl_trainer.data.values import as_flag, decode_nested
from nrl_trainer.experience import Messages

# In order, these are OpenAI's, two of ms-swift's, LLaMA-Factory's, slime's, and the field's own word.
_FLAG_KEYS = ("weight", "loss", "loss_scale", "loss_weight", "step_loss_mask", "loss_mask")


def is_masked(message_or_row: dict[str, Any]) -> bool:
    """Whether one of its flags is 0 or false."""
    return any(as_flag(message_or_row[key]) == 0 for key in _FLAG_KEYS if key in message_or_row)


def is_undesirable(row: Row, *, has_answer: bool) -> bool:
    """Whether KTO's label says that the completion is a bad one.

    A `label` that is a number may well be a class, and one beside an answer may be what that answer says.
    """
    return as_flag(row.get("kto_tag")) == 0 or (as_flag(row.get("label")) is False and not has_answer)


def apply_mask_column(messages: Messages, row: Row) -> Messages:
    """Gives each message its flag from the column `loss_mask`, if that has one for each."""
    mask = _mask_column(row)
    if mask is None or len(mask) != len(messages):
        return messages
    return [message | {"loss_mask": flag} for message, flag in zip(messages, mask, strict=True)]


def ignored_flag_warnings(messages: Messages, row: Row) -> list[str]:
    """Returns a line for each thing that the flags ask for and do not get, since a turn is either learned or not."""
    flag_holders = [row, *(message for message in messages if message["role"] == "assistant")]
    warnings = [
        f"{key} is neither 0 nor 1, and nrl weighs all learned turns alike; to favour rows, use spec.data.mixture"
        for key in _FLAG_KEYS
        if any(as_flag(holder.get(key)) not in (None, 0, 1) for holder in flag_holders)
    ]
    if _mask_column(row) is not None and not any("loss_mask" in message for message in messages):
        warnings.append("the column loss_mask is not applied; give it one flag for each message")
    if as_flag(row.get("label")) == 0:
        warnings.append(
            "this row is learned although its label is 0 or false; if that marks a bad completion, name it kto_tag"
        )
    return warnings


def _mask_column(row: Row) -> list[Any] | None:
    mask = decode_nested(row.get("loss_mask"))
    return mask if isinstance(mask, list) else None
