"""A real S3 server for tests: SeaweedFS, with keys of its own and one empty bucket."""

import json
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path

from e2e.cluster import tools
from e2e.cluster.control_plane import ADDRESS, CONTROL
from e2e.cluster.shell import ClusterUnavailable, background, run, until

BUCKET = "nrl"
LOOPBACK = "127.0.0.1"
_COMPONENTS = ("master", "volume", "filer", "s3")
_PORTS = [f"{component}.{kind}" for component in _COMPONENTS for kind in ("port", "port.grpc")]


@dataclass(frozen=True)
class StoreServer:
    """A running object store, with the variables by which this machine and pods reach it."""

    scheme: str
    bucket: str
    environment: dict[str, str]
    pod_environment: dict[str, str]

    @property
    def uri(self) -> str:
        return f"{self.scheme}://{self.bucket}"


@contextmanager
def s3_server(*, in_cluster: bool = False) -> Iterator[StoreServer]:
    """Runs the server. Pods reach it only with `in_cluster`.

    Unlike S3, it holds up writes after the first until it is 15 s old, and lists an emptied folder for a while.
    """
    if in_cluster and not CONTROL.pid():
        raise ClusterUnavailable("pods reach the S3 server only in the namespace cluster, which is not up")
    tools.from_conda("seaweedfs", ["seaweedfs=4.18"])
    access_key = secrets.token_hex(10)
    secret_key = secrets.token_hex(20)
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nrl-s3-")))
        port = stack.enter_context(_seaweed(home, access_key, secret_key))
        if in_cluster:
            stack.enter_context(forward_to_cluster(home, port))

        def environment(host: str) -> dict[str, str]:
            return {
                "AWS_ENDPOINT_URL": f"http://{host}:{port}",
                "AWS_ACCESS_KEY_ID": access_key,
                "AWS_SECRET_ACCESS_KEY": secret_key,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
            }

        yield StoreServer("s3", BUCKET, environment(LOOPBACK), environment(ADDRESS if in_cluster else LOOPBACK))


@contextmanager
def _seaweed(home: Path, access_key: str, secret_key: str) -> Iterator[int]:
    """Runs SeaweedFS, and gives the port of its S3 API."""
    identity = {
        "name": "test",
        "credentials": [{"accessKey": access_key, "secretKey": secret_key}],
        "actions": ["Admin"],
    }
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    with ExitStack() as probes:
        ports = {name: probes.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for name in _PORTS}
    command = [
        "weed",
        "-logtostderr",
        "server",
        f"-dir={home}",
        f"-ip={LOOPBACK}",
        f"-ip.bind={LOOPBACK}",
        *(f"-{name}={port}" for name, port in ports.items()),
        "-master.peers=none",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=1024",
        "-volume.max=64",
        "-volume.minFreeSpace=100MiB",
        "-filer",
        "-filer.localSocket=filer.sock",
        "-s3",
        "-s3.config=s3.json",
        "-s3.localSocket=s3.sock",
        "-s3.iam=false",
        "-s3.port.iceberg=0",
    ]
    with ExitStack() as stack:
        for component in _COMPONENTS:  # No option moves these out of /tmp.
            stack.callback(
                Path(f"/tmp/seaweedfs-{component}-grpc-{ports[f'{component}.port.grpc']}.sock").unlink, missing_ok=True
            )
        stack.enter_context(background(home, *command))
        try:
            until(
                "SeaweedFS to ask for keys",
                lambda: http_status(ports["s3.port"], "GET", "/") == HTTPStatus.FORBIDDEN,
                60,
            )
            # A bucket is a folder of the filer, which takes requests that are not signed.
            bucket = (ports["filer.port"], "POST", f"/buckets/{BUCKET}/")
            until("SeaweedFS to make a bucket", lambda: http_status(*bucket) == HTTPStatus.CREATED, 10)
        except TimeoutError as error:
            error.add_note((home / "log").read_text()[-3000:])
            raise
        yield ports["s3.port"]


@contextmanager
def forward_to_cluster(home: Path, port: int) -> Iterator[None]:
    """Serves a port of loopback on the cluster's bridge too. A socket file crosses network namespaces."""
    in_control_network = CONTROL.enter("net")
    listen = f"TCP-LISTEN:{port},bind={ADDRESS},reuseaddr,fork,nodelay,backlog=128"
    with (
        background(home, "socat", "UNIX-LISTEN:relay.sock,fork,backlog=128", f"TCP:{LOOPBACK}:{port},nodelay"),
        background(home, *in_control_network, "socat", listen, "UNIX-CONNECT:relay.sock"),
    ):
        request = (*in_control_network, "socat", "-", f"TCP:{ADDRESS}:{port},shut-none")
        until("the forwarded port", lambda: run(*request, data="GET / HTTP/1.0\r\n\r\n"), 10)
        yield


def http_status(port: int, method: str, path: str) -> int | None:
    """Returns the status of a request to a port of loopback, or None while nothing answers."""
    with suppress(OSError), closing(HTTPConnection(LOOPBACK, port, timeout=5)) as connection:
        connection.request(method, path)
        return connection.getresponse().status
    return None
