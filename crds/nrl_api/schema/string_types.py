"""The types of string fields. Each has one pattern for pydantic and the API server, and words for its error."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator, WithJsonSchema

RUN_NAME = r"^[a-z]([-a-z0-9]*[a-z0-9])?$"
RUN_NAME_LENGTH = 53
_OBJECT_NAME = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
_SHORT_NAME = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"
_LABEL_VALUE = r"^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$"
_ENV_NAME = r"^[-._a-zA-Z][-._a-zA-Z0-9]*$"
_ABSOLUTE_PATH = r"^/[^:]+$"
_TOP_FOLDER = r"^/[a-z][-a-z0-9_]*$"
_WORD = r"^\S+$"
_DIGEST = r"^[0-9a-f]{64}$"
# No "*", "?" or "[", which fsspec takes for a pattern, and no "." or ".." as a folder.
_BUCKET = r"(s3|gs|az)://[a-z0-9][-a-z0-9._]+[a-z0-9](/[-A-Za-z0-9_=+@][-A-Za-z0-9_.=+@]*)*/?"
_BUCKET_URI = rf"^{_BUCKET}$"
_LOCATION = rf"^({_BUCKET}|[^:]+)$"
_FUNCTION = r"[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)*:[A-Za-z_][A-Za-z0-9_]*"
_CURVE_NAME = r"^[A-Za-z0-9][-A-Za-z0-9_.]*$"
_GIT_URL = r"^https?://[^\s/@?#]+/[^\s?#]+$"
_SERVER = r"^https?://[^\s/@?#]+(/[^\s?#]*)?$"
_INNER_PATH = r"^\.?[^/.][^/]*(/\.?[^/.][^/]*)*/?$"
_REQUIREMENT = r"^[A-Za-z0-9][ -~]*$"  # So never one of pip's options.
_ARGUMENT = r"^[^\x00]*$"
_POSITIVE = r"([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)"
_CORES = rf"^{_POSITIVE}m?$"
_BYTES = rf"^{_POSITIVE}([MGT]i?)$"
_LABEL_KEY = r"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$"

_USER_FUNCTION = "module:function for a function of your own"
# By pattern, what an error says that the value must be.
EXPECTED = {
    RUN_NAME: "lower-case letters, digits and '-', starting with a letter and not ending in '-', as KubeRay demands",
    _OBJECT_NAME: "a Kubernetes name: lower-case letters, digits, '-' and '.'",
    _SHORT_NAME: "lower-case letters, digits and '-'",
    _LABEL_VALUE: "a label value: letters, digits, '-', '_' and '.'",
    _ENV_NAME: "a variable name: letters, digits and '_', not starting with a digit",
    _ABSOLUTE_PATH: "an absolute path without ':'",
    _TOP_FOLDER: "a folder at the root, such as /app",
    _WORD: "text without spaces",
    _DIGEST: "a SHA-256 digest, in 64 lower-case hexadecimal digits",
    _BUCKET_URI: "s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX, in letters, digits and '-_.=+@'",
    _LOCATION: "a path without ':', or s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX",
    _GIT_URL: "an https:// address with no user or password in it, which go in secretName",
    _SERVER: "an http:// or https:// address with no user or password in it, which go in spec.env",
    _LABEL_KEY: "a label's key, such as pool or example.com/pool",
    _INNER_PATH: "a relative path without . or .. in it",
    _REQUIREMENT: "a package as pip takes it, such as emoji==2.14",
    _ARGUMENT: "text without a NUL character",
    _CURVE_NAME: "letters, digits, '-', '_' and '.'",
}


BUILT_IN_PARTS: dict[str, tuple[str, ...]] = {}  # The built-in names that each pattern of `function_name` allows.


def function_name(*built_in: str) -> Any:
    """Returns the annotation for a string that is one of `built_in`, or a `module:function` of the user's."""
    pattern = f"^({'|'.join([*built_in, _FUNCTION])})$"
    EXPECTED[pattern] = f"{', '.join(built_in)}, or {_USER_FUNCTION}" if built_in else _USER_FUNCTION
    BUILT_IN_PARTS[pattern] = built_in
    return Field(pattern=pattern, max_length=200)


def _validate_cores(value: object) -> int | str:
    if type(value) is int and value > 0:
        return value
    if isinstance(value, str) and len(value) <= 32 and re.fullmatch(_CORES, value):
        return value
    if isinstance(value, float) and value > 0:
        raise ValueError(f'Kubernetes takes a fraction only as text; write "{value}"')
    raise ValueError("must be a positive number of cores, such as 2 or 1500m")


def _validate_size(value: object) -> str:
    """Requires a unit, since Kubernetes would take 64 for bytes and 512m for half a byte, which nobody means."""
    if isinstance(value, str) and len(value) <= 32 and re.fullmatch(_BYTES, value):
        return value
    raise ValueError("must be a size with a unit, such as 512Mi or 16Gi")


def _validate_label_keys(labels: dict[str, str]) -> dict[str, str]:
    for key in labels:
        if not re.fullmatch(_LABEL_KEY, key):
            raise ValueError(f"{key!r} is not a label's key, such as pool or example.com/pool")
    return labels


RunName = Annotated[str, Field(pattern=RUN_NAME, max_length=RUN_NAME_LENGTH)]
ObjectName = Annotated[str, Field(pattern=_OBJECT_NAME, max_length=253)]
ShortName = Annotated[str, Field(pattern=_SHORT_NAME, max_length=50)]
LabelValue = Annotated[str, Field(pattern=_LABEL_VALUE, max_length=63)]
LabelName = Annotated[str, Field(pattern=_LABEL_VALUE, min_length=1, max_length=63)]
LabelKey = Annotated[str, Field(pattern=_LABEL_KEY, max_length=317)]
EnvName = Annotated[str, Field(pattern=_ENV_NAME, max_length=253)]
AbsolutePath = Annotated[str, Field(pattern=_ABSOLUTE_PATH, max_length=1024)]
TopFolder = Annotated[str, Field(pattern=_TOP_FOLDER, max_length=64)]
Word = Annotated[str, Field(pattern=_WORD, max_length=512)]
Digest = Annotated[str, Field(pattern=_DIGEST, max_length=64)]
BucketUri = Annotated[str, Field(pattern=_BUCKET_URI, max_length=512)]
Location = Annotated[str, Field(pattern=_LOCATION, max_length=1024)]
CurveName = Annotated[str, Field(pattern=_CURVE_NAME, max_length=63)]
GitUrl = Annotated[str, Field(pattern=_GIT_URL, max_length=512)]
Server = Annotated[str, Field(pattern=_SERVER, max_length=512)]
InnerPath = Annotated[str, Field(pattern=_INNER_PATH, max_length=512)]
Requirement = Annotated[str, Field(pattern=_REQUIREMENT, max_length=512)]
Argument = Annotated[str, Field(pattern=_ARGUMENT, max_length=32768)]
Text = Annotated[str, Field(min_length=1, max_length=1024)]
Passage = Annotated[str, Field(min_length=1, max_length=32768)]
Labels = Annotated[dict[str, LabelValue], AfterValidator(_validate_label_keys)]
Cores = Annotated[
    int | str,
    PlainValidator(_validate_cores),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": _CORES, "maxLength": 32, "minimum": 1}),
]
Size = Annotated[
    str, PlainValidator(_validate_size), WithJsonSchema({"type": "string", "pattern": _BYTES, "maxLength": 32})
]
