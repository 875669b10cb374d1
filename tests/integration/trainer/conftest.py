import pytest


@pytest.fixture(scope="package")
def world():
    from tests.support.trainer.world import World, local_ray

    with local_ray():
        yield World()
