"""`kubectl nrl rehearse` trains a miniature of a run on CPUs."""

import tempfile
from pathlib import Path

from kubectl_nrl import options


def rehearse(file: options.File, settings: options.Settings = None) -> None:
    """Check a run's layout against its model, then train a miniature of it on this machine's CPUs."""
    from kubectl_nrl.local.launch import launch
    from kubectl_nrl.manifest.loading import load

    manifest = load(file, settings, None)
    with tempfile.TemporaryDirectory(prefix="nrl-rehearsal-") as output:
        launch([manifest], Path(output), "rehearsal")
