import pytest

from tests.support.sandboxes import bubblewrap_pool, listening_agent

SMALL = {"size": 1, "memory": "64Mi", "disk": "8Mi", "maxProcesses": 24, "maxOutput": "1Mi"}


@pytest.fixture(scope="module", params=["bubblewrap", "tcp"])
def pool(request):
    """One small sandbox, so that each test also finds it as the earlier ones left it. `tcp` is the mode of pods."""
    with (bubblewrap_pool if request.param == "bubblewrap" else listening_agent)(**SMALL) as started:
        yield started


@pytest.fixture
def sandbox(pool):
    with pool.acquire() as leased:
        yield leased
