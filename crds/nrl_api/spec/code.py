"""Where the user's code comes from."""

from typing import Self

from pydantic import Field, model_validator

from nrl_api.schema.base import CelRule, Strict
from nrl_api.schema.string_types import AbsolutePath, Digest, GitUrl, InnerPath, ObjectName, Requirement, Text, Word

MAX_BYTES = 500 * 10**6
GIT_VARIABLES = {"username": "NRL_GIT_USERNAME", "password": "NRL_GIT_PASSWORD"}  # By the Secret's keys.
_ONE_PROJECT = "give git or path, not both"


class Git(Strict):
    url: GitUrl = Field(description="An `https://` or `http://` address, without a password.")
    revision: Word | None = Field(
        default=None,
        description="A branch, a tag or a whole commit id. Unset: the default branch. The run keeps the commit that "
        "it finds at its start, and `status.commit` gives it.",
    )
    sub_path: InnerPath | None = Field(default=None, description="The project's folder. Unset: the repository's top.")
    secret_name: ObjectName | None = Field(
        default=None, description="For a private repository: a Secret with `username` and `password`, such as a token."
    )


class Code(Strict):
    snapshot: Digest | None = Field(
        default=None,
        description="The SHA-256 of `code/DIGEST.tar.gz` in the storage, which holds what `kubectl nrl launch` froze: "
        "the project, the local data and the libraries.",
    )
    git: Git | None = Field(default=None, description="The project is in this repository.")
    path: AbsolutePath | None = Field(
        default=None, description="The project is this folder of the image or of a volume. It is not frozen."
    )
    packages: list[Requirement] | None = Field(
        default=None, max_length=64, description="More Python packages for every pod, as pip takes them."
    )
    libraries: list[Text] | None = Field(
        default=None, max_length=8, description="Folders with forks of libraries, which every pod imports first."
    )

    rules = (CelRule("!(has(self.git) && has(self.path))", _ONE_PROJECT),)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.git and self.path:
            raise ValueError(_ONE_PROJECT)
        return self


def archive_path(storage_root: str, digest: str) -> str:
    return f"{storage_root}/code/{digest}.tar.gz"
