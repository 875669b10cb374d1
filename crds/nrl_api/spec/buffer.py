"""`spec.buffer`: where scored completions wait between generating and learning."""

import json
import posixpath
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nrl_api.schema.base import Json, Strict
from nrl_api.schema.cel import Predicate, ValidationRule, among, cel_rules, enforce, given, unused
from nrl_api.schema.markers import ReadBy
from nrl_api.schema.string_types import CurveName, Location, Text


def _matches(field: str, pattern: str) -> Predicate:
    """Holds if the field matches.

    It replaces a field's own pattern, whose error would repeat a password in the value.
    """
    return Predicate(
        f"(has(self.{field}) && self.{field}.matches({json.dumps(pattern)}))",
        lambda document: field in document and bool(re.search(pattern, document[field])),
    )


def _has_plain_secret(spec: Json) -> bool:
    secret_names = ("PGPASSWORD", spec["buffer"].get("urlVariable"))
    return any("value" in variable and variable["name"] in secret_names for variable in spec.get("env", ()))


_IS_SQL = among("kind", "sql")
_RULES = (
    ValidationRule(
        "url",
        _matches("url", "(?i)://[^:]*:.*@|(password|passwd|pwd|secret|token)(=|%3d)"),
        "may hold no password; set PGPASSWORD from a Secret in spec.env, or use urlVariable",
    ),
    ValidationRule("url", _matches("url", "^sqlite"), "for SQLite, give its file as path"),
    ValidationRule(
        "url",
        given("url") & ~_matches("url", "^[a-z][a-z0-9_+]*://[!-~]*$"),
        "must be a database's URL, such as postgresql://user@host/database",
    ),
    ValidationRule(
        "urlVariable",
        given("urlVariable") & ~_matches("urlVariable", "^[A-Za-z_][A-Za-z0-9_]*$"),
        "must be the name of a variable, such as DATABASE_URL",
    ),
    unused("path", ~among("kind", "files", "sql"), "needs kind: files or sql"),
    *(unused(field, ~_IS_SQL, "needs kind: sql") for field in ("url", "urlVariable", "name")),
    ValidationRule("path", given("path") & given("url", "urlVariable"), "give one of path, url and urlVariable"),
    ValidationRule("url", given("url") & given("urlVariable"), "give one of path, url and urlVariable"),
    ValidationRule(
        "path", _IS_SQL & _matches("path", "^(s3|gs|az)://"), "SQLite needs a file system; use kind: files, or a url"
    ),
)

_HAS_LOCATION = given("buffer.path", "buffer.url", "buffer.urlVariable")
_HAS_PLAIN_SECRET = Predicate(
    "(has(self.env) && self.env.exists(item, has(item.value) && (item.name == 'PGPASSWORD'"
    " || (has(self.buffer.urlVariable) && item.name == self.buffer.urlVariable))))",
    _has_plain_secret,
)
# These are checked on the whole spec.
SPEC_RULES = (
    ValidationRule(
        "buffer",
        among("mode", "learn") & among("buffer.kind", "files", "sql") & ~_HAS_LOCATION,
        "the mode learn needs path, url or urlVariable, to find what another run wrote",
    ),
    ValidationRule(
        "buffer.path",
        among("buffer.kind", "sql") & given("storage.uri") & ~_HAS_LOCATION,
        "SQLite cannot be in the object store of storage.uri; use kind: files, a url, or a path on a volume",
    ),
    ValidationRule(
        "env",
        given("buffer.url", "buffer.urlVariable") & _HAS_PLAIN_SECRET,
        "PGPASSWORD and buffer.urlVariable may have no value here; use valueFrom, or with --local export them",
    ),
)


class Buffer(Strict):
    """The kind of the buffer, and its location."""

    kind: Literal["memory", "files", "sql"] = Field(
        default="memory",
        description="`memory` is a queue within the run. `files` and `sql` keep every step's completions.",
    )
    path: Annotated[Location | None, ReadBy.TRAINER] = Field(
        default=None,
        description="The folder of the files, on a volume or in an object store, or the SQLite file. Defaults to "
        "`buffer` or `buffer.sqlite` in the run directory.",
    )
    url: Annotated[Text | None, ReadBy.TRAINER] = Field(
        default=None,
        description="The database that `sql` uses in place of SQLite, as `postgresql://user@host/database`, with no "
        "password. PostgreSQL's password is read from the variable `PGPASSWORD`.",
    )
    url_variable: Annotated[Text | None, ReadBy.TRAINER] = Field(
        default=None,
        description="In place of `url`, names the variable that holds the whole URL, which `env` fills from a Secret.",
    )
    name: Annotated[CurveName | None, ReadBy.TRAINER] = Field(
        default=None, description="Tells apart the `sql` buffers of one database. Defaults to `default`."
    )

    rules = cel_rules(_RULES)

    @model_validator(mode="after")
    def _check(self) -> Self:
        enforce(_RULES, self.document())
        return self

    def cluster_errors(self, volumes: Iterable[str]) -> list[str]:
        """Returns an error if the buffer is on none of `volumes`, which are the folders that outlive a pod."""
        if not self.path or "://" in self.path:
            return []
        path = PurePosixPath(posixpath.normpath(self.path))
        if any(path.is_relative_to(volume) for volume in volumes):
            return []
        return [f"spec.buffer.path: {self.path} would be lost with its pod; give an absolute path on a claim"]
