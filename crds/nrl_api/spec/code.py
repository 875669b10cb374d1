"""`spec.code`: where the user's code comes from."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from nrl_api.schema.base import CelRule, Strict
from nrl_api.schema.markers import Needs
from nrl_api.schema.string_types import AbsolutePath, Digest, GitUrl, InnerPath, ObjectName, Requirement, Text, Word

MAX_BYTES = 500 * 10**6
GIT_VARIABLES = {"username": "NRL_GIT_USERNAME", "password": "NRL_GIT_PASSWORD"}  # By the Secret's keys.
_ONE_PROJECT = "give git or path, not both"


class Git(Strict):
    """A revision of a git repository."""

    url: GitUrl = Field(description="The repository's `https://` or `http://` address, without a password.")
    revision: Word | None = Field(
        default=None,
        description="A branch, a tag or a full commit id. Defaults to the default branch. The run keeps the commit "
        "that it finds at its start, and `status.commit` gives it.",
    )
    sub_path: InnerPath | None = Field(
        default=None, description="The project's folder in the repository. Defaults to the repository's root."
    )
    secret_name: ObjectName | None = Field(
        default=None,
        description="A Secret with the `username` and `password`, such as a token, for a private repository.",
    )


class Code(Strict):
    """The user's project, and the packages and libraries that it needs."""

    snapshot: Annotated[Digest | None, Needs.CLUSTER] = Field(
        default=None,
        description="The SHA-256 of `code/DIGEST.tar.gz` in the storage. That is the snapshot which `kubectl nrl "
        "launch` made of the project, the local data and the libraries.",
    )
    git: Git | None = Field(default=None, description="Takes the project from this git repository.")
    path: AbsolutePath | None = Field(
        default=None,
        description="Takes the project from this folder of the image or of a volume. No snapshot is made of it.",
    )
    packages: list[Requirement] | None = Field(
        default=None, max_length=64, description="Additional Python packages for every pod, as pip takes them."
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
    """Returns where the snapshot with this digest is in the storage."""
    return f"{storage_root}/code/{digest}.tar.gz"
