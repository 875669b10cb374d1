"""Emulators of Google Cloud Storage and of Azure Blob Storage for tests, on loopback and with one empty bucket.

Their variables leave a client no reason to look for credentials anywhere else.
"""

import base64
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from e2e.cluster import tools
from e2e.cluster.object_store import BUCKET, LOOPBACK, StoreServer, http_status
from e2e.cluster.shell import TOOLS, announce, background, run, until

_FAKE_GCS_SERVER = "v1.56.1"
_AZURITE = "3.37.0"
_ACCOUNT = "nrltest"


@contextmanager
def gcs_server() -> Iterator[StoreServer]:
    """Runs fake-gcs-server, which asks for no credentials and keeps its objects in memory."""
    program = _install_fake_gcs_server()
    port = _free_port()
    address = f"http://{LOOPBACK}:{port}"
    with tempfile.TemporaryDirectory(prefix="nrl-gcs-") as home:
        Path(home, "buckets", BUCKET).mkdir(parents=True)
        options = ("-scheme=http", f"-host={LOOPBACK}", f"-port={port}", f"-external-url={address}")
        with _serving(Path(home), port, str(program), *options, "-backend=memory", "-data=buckets", "-log-level=error"):
            environment = {"STORAGE_EMULATOR_HOST": address, "NO_GCE_CHECK": "true", "GCSFS_NO_TELEMETRY": "1"}
            yield StoreServer("gs", BUCKET, environment, environment)


@contextmanager
def azure_server() -> Iterator[StoreServer]:
    """Runs Azurite's blob service, with an account and a key of its own."""
    from azure.storage.blob import BlobServiceClient

    program = _install_azurite()
    port = _free_port()
    key = base64.b64encode(secrets.token_bytes(32)).decode()
    connection = (
        f"DefaultEndpointsProtocol=http;AccountName={_ACCOUNT};AccountKey={key};"
        f"BlobEndpoint=http://{LOOPBACK}:{port}/{_ACCOUNT}"
    )
    options = ("--blobHost", LOOPBACK, "--blobPort", str(port), "--silent", "--skipApiVersionCheck")
    command = ("env", f"AZURITE_ACCOUNTS={_ACCOUNT}:{key}", str(program), *options, "--disableTelemetry")
    with tempfile.TemporaryDirectory(prefix="nrl-azure-") as home, _serving(Path(home), port, *command):
        with BlobServiceClient.from_connection_string(connection) as client:
            client.create_container(BUCKET)
        environment = {"AZURE_STORAGE_CONNECTION_STRING": connection}
        yield StoreServer("az", BUCKET, environment, environment)


@contextmanager
def _serving(home: Path, port: int, *command: str) -> Iterator[None]:
    with background(home, *command):
        try:
            until("the emulator to answer", lambda: http_status(port, "GET", "/"), 120)
        except TimeoutError as error:
            error.add_note((home / "log").read_text()[-3000:])
            raise
        yield


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def _install_fake_gcs_server() -> Path:
    program = TOOLS / f"fake-gcs-server-{_FAKE_GCS_SERVER}" / "fake-gcs-server"
    with tools.install_lock("fake-gcs-server"):
        if not program.exists():
            if not shutil.which("go"):
                tools.from_conda("go", ["go-nocgo>=1.25"])
            announce(f"Building fake-gcs-server {_FAKE_GCS_SERVER}, which takes a few minutes once")
            module = f"github.com/fsouza/fake-gcs-server@{_FAKE_GCS_SERVER}"
            run("go", "install", module, env={"GOBIN": str(program.parent), "CGO_ENABLED": "0"})
    return program


def _install_azurite() -> Path:
    tools.from_conda("node", ["nodejs=22"])
    prefix = TOOLS / f"azurite-{_AZURITE}"
    with tools.install_lock("azurite"):
        if not (prefix / "installed").exists():
            announce(f"Installing Azurite {_AZURITE}")
            quiet_flags = ("--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier")
            run("npm", "install", "--prefix", prefix, *quiet_flags, f"azurite@{_AZURITE}")
            (prefix / "installed").touch()
    return prefix / "node_modules" / ".bin" / "azurite-blob"
