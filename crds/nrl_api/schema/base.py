"""The base classes of all models, and the rules that they hand to the API server."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.alias_generators import to_camel

# A Kubernetes object or a piece of one, as its API takes and gives it.
Json = dict[str, Any]

# For `json_schema_extra`: the API server must not fill this default in, or a preset's value would look like the user's.
NO_CRD_DEFAULT: Json = {"x-no-crd-default": True}


@dataclass(frozen=True)
class Inapplicable:
    """Says when some fields would do nothing, whatever their values. A form leaves them out then."""

    fields: tuple[str, ...]  # From the model that has the rule, with `[]` for every item of a list.
    holds: Callable[[Json], bool]


@dataclass(frozen=True)
class CelRule:
    """A CEL rule for the API server. The model's own validator makes the same check offline."""

    cel: str
    message: str
    field: str = ""
    inapplicable: Inapplicable | None = None


class FieldError(ValueError):
    """Raised by a model's validator to blame a field below the model."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class Document(BaseModel):
    """An immutable model whose keys are in camel case, as Kubernetes spells them."""

    model_config = ConfigDict(alias_generator=to_camel, frozen=True, defer_build=True, allow_inf_nan=False)
    rules: ClassVar[tuple[CelRule, ...]] = ()

    def document(self) -> Json:
        """Returns the model as JSON, without the fields that are None."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def without_defaults(self) -> Json:
        """Returns the document without its default values, so that an older version that lacks a field reads it too.

        A value that a preset may supply stays.
        """
        document = self.document()
        for name, field in type(self).model_fields.items():
            key = field.alias or name
            value = getattr(self, name)
            if key not in document:
                continue
            if isinstance(value, Document):
                section = value.without_defaults()
                document[key] = {nested: section[nested] for nested in section if nested in document[key]}
            elif isinstance(value, list) and all(isinstance(item, Document) for item in value):
                document[key] = [item.without_defaults() for item in value]
            is_default = document[key] == {} if field.default_factory else value == field.default
            if is_default and field.json_schema_extra != NO_CRD_DEFAULT:
                del document[key]
        return document


class Record(Document):
    """A document that nrl writes. Unknown fields are ignored, so that what a newer version wrote still opens."""

    model_config = ConfigDict(validate_by_name=True)


class Strict(Document):
    """A document that users write. It takes no unknown key, and converts no value to fit a type."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, data: object) -> object:
        """Drops the fields that are null, as the API server does."""
        if not isinstance(data, dict):
            return data
        field_keys = {field.alias for field in cls.model_fields.values()}
        return {key: value for key, value in data.items() if value is not None or key not in field_keys}

    def require_one_of(self, *fields: str) -> None:
        """Makes the check of `one_of` offline."""
        if sum(getattr(self, field) is not None for field in fields) != 1:
            raise ValueError(one_of(*fields).message)


def one_of(*fields: str) -> CelRule:
    """Returns the rule that exactly one of the fields is set."""
    keys = [to_camel(field) for field in fields]
    presence = ", ".join(f"has(self.{key})" for key in keys)
    return CelRule(f"[{presence}].exists_one(given, given)", f"give exactly one of {', '.join(keys)}")
