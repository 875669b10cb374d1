from functools import partial

import pytest


@pytest.fixture(scope="package")
def world():
    from tests.trainer.world import World, local_ray

    with local_ray():
        yield World()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Gives the folder of one of `models.MODELS`."""
    from tests.trainer import models

    return partial(models.build, tmp_path_factory.mktemp("models"))
