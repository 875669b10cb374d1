import uuid

import pytest

from e2e.cluster.object_store import s3_server
from nrl_api import places
from nrl_api.run_directory import RunDirectory


@pytest.fixture(scope="session")
def s3():
    with s3_server() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        # fsspec shares its clients, and each remembers the first address that it was given.
        forget_clients = type(places.place(f"s3://{server.bucket}").fs).clear_instance_cache
        forget_clients()
        yield server
        forget_clients()


@pytest.fixture(params=["disk", "s3"])
def new_directory(request, tmp_path):
    root = tmp_path if request.param == "disk" else f"s3://{request.getfixturevalue('s3').bucket}"
    return lambda: RunDirectory(f"{root}/{uuid.uuid4().hex}")
