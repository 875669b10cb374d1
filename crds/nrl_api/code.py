"""The user's code, and the layout of the archive that `launch` freezes it in."""

from pydantic import Field

from nrl_api.base import Strict
from nrl_api.formats import Digest

# In the archive.
PROJECT = "project"  # The manifest's folder.
DATA = "data"  # Holds the one file or folder that `data.train.path` names.


class Code(Strict):
    snapshot: Digest = Field(
        description="The SHA-256 of `code/DIGEST.tar.gz` in the storage, which holds the rewards and the local data. "
        "`kubectl nrl launch` uploads it, and sets this."
    )

    def archive(self, storage_root: str) -> str:
        return f"{storage_root}/code/{self.snapshot}.tar.gz"
