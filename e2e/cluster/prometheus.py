"""Debian's Prometheus, beside the namespace cluster's API server.

That build cannot discover pods, and the Prometheus Operator does not run here. So `_targets` stands in for the one, and
`_scrape_config` for the other's reading of a PodMonitor.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from e2e.cluster.control_plane import CONTROL
from e2e.cluster.shell import TOOLS, ClusterUnavailable, announce, background, kubectl, run, until
from nrl_api.schema.base import Json
from nrl_api.storage import fs

_ADDRESS = "127.0.0.1:9090"  # In the control plane's own network namespace.
_POD = "__meta_kubernetes_pod"


def program(name: str) -> Path:
    """Returns one of Prometheus's programs. The package is only unpacked, since installing it would start a server."""
    folder = TOOLS / "prometheus"
    if not folder.exists():
        if not shutil.which("apt-get"):
            raise ClusterUnavailable("Prometheus comes from Debian, and there is no apt-get")
        announce("Fetching Prometheus")
        with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
            fetch = "apt-get download prometheus && { apt-get download promtool || true; }"  # Debian 13 splits it.
            script = f'cd "$1" && {fetch} && for file in *.deb; do dpkg -x "$file" root; done'
            run("sh", "-c", script, "sh", scratch)
            Path(scratch, "root").rename(folder)
    return folder / "usr/bin" / name


def _labels(labels: dict[str, str]) -> dict[str, str]:
    return {f"{_POD}_label_{re.sub('[^a-z0-9]', '_', key)}": value for key, value in labels.items()}


def _targets() -> Iterator[Json]:
    for pod in json.loads(kubectl("get", "pods", "--all-namespaces", "--output=json"))["items"]:
        metadata = pod["metadata"]
        address = pod["status"].get("podIP")
        labels = {"namespace": metadata["namespace"], "pod": metadata["name"]} | _labels(metadata.get("labels", {}))
        if not address:
            continue
        ports = [port for container in pod["spec"]["containers"] for port in container.get("ports", ())]
        for port in ports:
            port_label = {f"{_POD}_container_port_name": port.get("name", "")}
            yield {"targets": [f"{address}:{port['containerPort']}"], "labels": labels | port_label}


def _scrape_config(monitor: Json) -> Json:
    spec = monitor["spec"]
    (endpoint,) = spec["podMetricsEndpoints"]
    required_labels = _labels(spec["selector"]["matchLabels"]) | {f"{_POD}_container_port_name": endpoint["port"]}
    relabelings = endpoint.get("relabelings", ())
    return {
        "job_name": monitor["metadata"]["name"],
        "honor_labels": endpoint.get("honorLabels", False),
        "sample_limit": spec.get("sampleLimit", 0),
        "file_sd_configs": [{"files": ["targets.json"], "refresh_interval": "3s"}],
        "relabel_configs": [
            *({"action": "keep", "source_labels": [key], "regex": value} for key, value in required_labels.items()),
            *({"source_labels": rule["sourceLabels"], "target_label": rule["targetLabel"]} for rule in relabelings),
        ],
    }


@contextmanager
def server(monitors: list[Json], rules: Path) -> Iterator[Callable[[str], list[Json]]]:
    """Gives a function that evaluates a query, and also brings the targets up to date."""
    if not CONTROL.pid():
        raise ClusterUnavailable("Prometheus reaches pods only in the namespace cluster, which is not up")
    in_control_network = CONTROL.enter("net")

    config = {
        "global": {"scrape_interval": "3s", "evaluation_interval": "3s"},
        "rule_files": [str(rules)],
        "scrape_configs": list(map(_scrape_config, monitors)),
    }
    with tempfile.TemporaryDirectory() as folder:

        def query(text: str) -> list[Json]:
            fs.replace(Path(folder, "targets.json"), json.dumps(list(_targets())).encode())
            command = (program("promtool"), "query", "instant", "--format=json", f"http://{_ADDRESS}", text)
            return list(json.loads(run(*in_control_network, *command)))

        Path(folder, "config.yaml").write_text(json.dumps(config))
        flags = ("--config.file=config.yaml", "--storage.tsdb.path=data", f"--web.listen-address={_ADDRESS}")
        with background(Path(folder), *in_control_network, str(program("prometheus")), *flags):
            until("Prometheus to find a target", lambda: query("up"), every=1)
            yield query
