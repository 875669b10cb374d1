"""Reads the version strings of Kubernetes and KubeRay."""

import re


def major_minor(version: str) -> tuple[int, int] | None:
    """Returns (1, 28) for `v1.28.9-gke.1`, and None for text that is no version, such as the tag `nightly`."""
    match = re.match(r"v?(\d+)\.(\d+)", version)
    return (int(match[1]), int(match[2])) if match else None
