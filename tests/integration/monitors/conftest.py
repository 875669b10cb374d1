import os

import pytest

from nrl_trainer.monitors import client, group
from tests.support.monitors.servers import WANDB_KEY


@pytest.fixture(autouse=True)
def _settings(monkeypatch, tmp_path):
    """None of the developer's own accounts, and time enough for a busy machine."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_API_KEY", WANDB_KEY)
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "wandb-settings"))
    monkeypatch.setattr(group, "CLOSE_SECONDS", 300)
    monkeypatch.setattr(client, "RESPONSE_SECONDS", 300)
    monkeypatch.setattr(client, "RETRY_SECONDS", (1,))
