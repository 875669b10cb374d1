"""Builds images with neither Docker nor a registry."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from e2e.cluster.images import ContainerImage
from e2e.cluster.shell import TOOLS, announce, run, succeeds

_HOME = TOOLS / "images"
_BUILDAH = ("buildah", f"--root={_HOME / 'storage'}", f"--runroot={_HOME / 'run'}")
_BASE = "localhost/nrl-base:bookworm"
_PIP_SETTINGS = {"PIP_INDEX_URL": "index-url", "PIP_PROXY": "proxy", "PIP_TRUSTED_HOST": "trusted-host"}


def build_base() -> None:
    """Builds an image with Debian and Python 3.12, which is what python:3.12-slim-bookworm would give."""
    if succeeds(*_BUILDAH, "inspect", "--type=image", _BASE):
        return
    announce("Making a base image")
    with tempfile.TemporaryDirectory(dir=TOOLS) as context:
        root = Path(context, "root")
        run("debootstrap", "--variant=minbase", "bookworm", root)
        for unwanted in ("var/cache/apt/archives", "usr/share/doc", "usr/share/locale", "usr/local", "dev"):
            shutil.rmtree(root / unwanted)
        unneeded = shutil.ignore_patterns("uv", "uvx", "*.a", "conda-meta", "man")
        shutil.copytree(sys.base_prefix, root / "usr/local", symlinks=True, ignore=unneeded)
        path = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        Path(context, "Dockerfile").write_text(f"FROM scratch\nCOPY root /\nENV PATH={path} LANG=C.UTF-8\n")
        run(*_BUILDAH, "build", "--isolation=chroot", f"--tag={_BASE}", context)


def build(image: ContainerImage) -> None:
    announce(f"Building {image.reference}")
    with tempfile.NamedTemporaryFile("w") as pip_config:
        # The build reaches packages as this machine does. Mounted, these settings stay out of the image.
        settings = [f"{key} = {os.environ[name]}" for name, key in _PIP_SETTINGS.items() if name in os.environ]
        pip_config.write("\n".join(["[global]", "cert = /etc/ssl/certs/ca-certificates.crt", *settings, ""]))
        pip_config.flush()
        run(
            *_BUILDAH,
            "build",
            "--isolation=chroot",
            "--layers",
            "--pull-never",
            f"--build-arg=BASE={_BASE}",
            "--volume=/etc/ssl/certs:/etc/ssl/certs:ro",
            f"--volume={pip_config.name}:/etc/pip.conf:ro",
            f"--file={image.dockerfile}",
            f"--tag={image.reference}",
            image.context,
        )


def archive(image: ContainerImage) -> Path:
    """Returns an image as a tar file, and builds it if need be. Only the newest archive of each image is kept."""
    path = _HOME / f"{image.name}@{image.tag}.tar"
    if not path.exists():
        build(image)
        for old_archive in _HOME.glob(f"{image.name}@*"):
            old_archive.unlink()
        temporary_path = path.with_suffix(".partial")
        run(*_BUILDAH, "push", image.reference, f"docker-archive:{temporary_path}:{image.reference}")
        temporary_path.rename(path)
    return path
