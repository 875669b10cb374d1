"""Builds krew's archive, and the manifest with its checksum: `make krew`."""

import argparse
import hashlib
import tarfile
import tempfile
from pathlib import Path
from string import Template

from hatchling.builders.wheel import WheelBuilder

from nrl_api import __version__

_HERE = Path(__file__).resolve().parent


def build(folder: Path, url: str | None) -> Path:
    """Writes the archive and nrl.yaml into a folder, and returns the path of the archive."""
    folder.mkdir(parents=True, exist_ok=True)
    archive = folder.resolve() / f"nrl-{__version__}-krew.tar.gz"
    checkout = _HERE.parent
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive, "w:gz") as tar:
        (wheel,) = map(Path, WheelBuilder(str(checkout)).build(directory=scratch, versions=["standard"]))
        for file in (_HERE / "kubectl-nrl", checkout / "LICENSE", wheel):
            tar.add(file, file.name)
        tar.add(checkout / "requirements/dev.txt", "constraints.txt")
    template = (_HERE / "nrl.yaml").read_text().partition("\n")[2]  # The first line says that it is a template.
    manifest = Template(template).substitute(
        version=__version__,
        uri=f"{url.rstrip('/')}/{archive.name}" if url else archive.as_uri(),
        sha256=hashlib.sha256(archive.read_bytes()).hexdigest(),
    )
    (folder / "nrl.yaml").write_text(manifest)
    return archive


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Where both go.")
    parser.add_argument("url", nargs="?", help="The folder that will serve the archive.")
    arguments = parser.parse_args()
    archive_path = build(arguments.folder, arguments.url)
    print(f"kubectl krew install --manifest={arguments.folder}/nrl.yaml --archive={archive_path}")
