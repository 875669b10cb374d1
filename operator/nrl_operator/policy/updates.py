"""Checked copies of the frozen models in a status."""

from typing import TypeVar

from nrl_api.schema.base import Record

_RecordT = TypeVar("_RecordT", bound=Record)


def updated(record: _RecordT, **changes: object) -> _RecordT:
    """Returns a copy with those changes. Unlike `model_copy`, it rejects an unknown field or a wrong type."""
    model = type(record)
    if unknown := changes.keys() - model.model_fields.keys():
        raise TypeError(f"{model.__name__} has no field {', '.join(sorted(unknown))}")
    return model.model_validate(vars(record) | changes)
