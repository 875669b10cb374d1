"""Where scored replies wait between generating and learning."""

import json
import posixpath
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Literal, Self

from pydantic import Field, model_validator

from nrl_api.schema.base import Json, Strict
from nrl_api.schema.cel import Predicate, ValidationRule, among, given, refuse, rules_of, unused
from nrl_api.schema.string_types import CurveName, Location, Text


def _matches(field: str, pattern: str) -> Predicate:
    """In place of a field's own pattern, whose error would repeat the value, and with it a password."""
    return Predicate(
        f"(has(self.{field}) && self.{field}.matches({json.dumps(pattern)}))",
        lambda document: field in document and bool(re.search(pattern, document[field])),
    )


def _spells_out_a_secret(spec: Json) -> bool:
    secret = ("PGPASSWORD", spec["buffer"].get("urlVariable"))
    return any("value" in each and each["name"] in secret for each in spec.get("env", ()))


_SQL = among("kind", "sql")
_REFUSALS = (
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
    *(unused(field, ~_SQL, "needs kind: sql") for field in ("url", "urlVariable", "name")),
    ValidationRule("path", given("path") & given("url", "urlVariable"), "give one of path, url and urlVariable"),
    ValidationRule("url", given("url") & given("urlVariable"), "give one of path, url and urlVariable"),
    ValidationRule(
        "path", _SQL & _matches("path", "^(s3|gs|az)://"), "SQLite needs a file system; use kind: files, or a url"
    ),
)

_WHERE = given("buffer.path", "buffer.url", "buffer.urlVariable")
_SPELLED_OUT = Predicate(
    "(has(self.env) && self.env.exists(item, has(item.value) && (item.name == 'PGPASSWORD'"
    " || (has(self.buffer.urlVariable) && item.name == self.buffer.urlVariable))))",
    _spells_out_a_secret,
)
# These are of the whole spec.
BUFFER_REFUSALS = (
    ValidationRule(
        "buffer",
        among("mode", "learn") & among("buffer.kind", "files", "sql") & ~_WHERE,
        "the mode learn needs path, url or urlVariable, to find what another run wrote",
    ),
    ValidationRule(
        "buffer.path",
        among("buffer.kind", "sql") & given("storage.uri") & ~_WHERE,
        "SQLite cannot be in the object store of storage.uri; use kind: files, a url, or a path on a volume",
    ),
    ValidationRule(
        "env",
        given("buffer.url", "buffer.urlVariable") & _SPELLED_OUT,
        "PGPASSWORD and buffer.urlVariable may have no value here; use valueFrom, or with --local export them",
    ),
)


class Buffer(Strict):
    kind: Literal["memory", "files", "sql"] = Field(
        default="memory", description="`memory` is a queue within the run. The others keep every step's replies."
    )
    path: Location | None = Field(
        default=None,
        description="The folder of the files, on a volume or in an object store, or the SQLite file. "
        "Unset: `buffer` or `buffer.sqlite` in the run directory.",
    )
    url: Text | None = Field(
        default=None,
        description="For `sql`: a database in place of SQLite, as `postgresql://user@host/database`, with no password. "
        "PostgreSQL's is read from the variable `PGPASSWORD`.",
    )
    url_variable: Text | None = Field(
        default=None, description="Or the variable that holds the whole URL, which `env` fills from a Secret."
    )
    name: CurveName | None = Field(
        default=None, description="For `sql`: tells apart the buffers of one database. Unset: `default`."
    )

    rules = rules_of(_REFUSALS)

    @model_validator(mode="after")
    def _goes_together(self) -> Self:
        refuse(_REFUSALS, self.document())
        return self

    def cluster_errors(self, volumes: Iterable[str]) -> list[str]:
        """`volumes` are the folders that outlive a pod."""
        if not self.path or "://" in self.path:
            return []
        if any(map(PurePosixPath(posixpath.normpath(self.path)).is_relative_to, volumes)):
            return []
        return [f"spec.buffer.path: {self.path} would be lost with its pod; give an absolute path on a claim"]
