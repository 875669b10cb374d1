import pytest

from kubectl_nrl.ui.background import Background
from tests.plugin.doctor_world import World
from tests.ui.pages import Pages


@pytest.fixture
def world(tmp_path, monkeypatch):
    return World(tmp_path, monkeypatch)


@pytest.fixture
def no_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def pages(tmp_path, monkeypatch):
    """Opens the pages without a browser. They wait for every answer, so that one drawing is enough."""
    get = Background.get
    monkeypatch.setattr(Background, "get", lambda self, key, work, version, **_: get(self, key, work, version, 60))
    return lambda *arguments, **keywords: Pages(tmp_path, *arguments, **keywords)
