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
from e2e.cluster.shell import TOOLS, Unavailable, announce, background, kubectl, run, until
from nrl_api.schema.base import Json
from nrl_api.storage import fs

_ADDRESS = "127.0.0.1:9090"  # In the control plane's own network namespace.
_POD = "__meta_kubernetes_pod"


def program(name: str) -> Path:
    """Unpacked and not installed, which would start a server on this machine."""
    folder = TOOLS / "prometheus"
    if not folder.exists():
        if not shutil.which("apt-get"):
            raise Unavailable("Prometheus comes from Debian, and there is no apt-get")
        announce("Fetching Prometheus")
        with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
            fetch = "apt-get download prometheus && { apt-get download promtool || true; }"  # Apart since Debian 13.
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
        for port in (port for each in pod["spec"]["containers"] for port in each.get("ports", ()) if address):
            named = {f"{_POD}_container_port_name": port.get("name", "")}
            yield {"targets": [f"{address}:{port['containerPort']}"], "labels": labels | named}


def _scrape_config(monitor: Json) -> Json:
    spec = monitor["spec"]
    (endpoint,) = spec["podMetricsEndpoints"]
    wanted = _labels(spec["selector"]["matchLabels"]) | {f"{_POD}_container_port_name": endpoint["port"]}
    copies = endpoint.get("relabelings", ())
    return {
        "job_name": monitor["metadata"]["name"],
        "honor_labels": endpoint.get("honorLabels", False),
        "sample_limit": spec.get("sampleLimit", 0),
        "file_sd_configs": [{"files": ["targets.json"], "refresh_interval": "3s"}],
        "relabel_configs": [
            *({"action": "keep", "source_labels": [key], "regex": value} for key, value in wanted.items()),
            *({"source_labels": each["sourceLabels"], "target_label": each["targetLabel"]} for each in copies),
        ],
    }


@contextmanager
def server(monitors: list[Json], rules: Path) -> Iterator[Callable[[str], list[Json]]]:
    """Gives a function that evaluates a query, and also brings the targets up to date."""
    if not CONTROL.pid():
        raise Unavailable("Prometheus reaches pods only in the namespace cluster, which is not up")
    inside = CONTROL.enter("net")

    config = {
        "global": {"scrape_interval": "3s", "evaluation_interval": "3s"},
        "rule_files": [str(rules)],
        "scrape_configs": list(map(_scrape_config, monitors)),
    }
    with tempfile.TemporaryDirectory() as folder:

        def query(text: str) -> list[Json]:
            fs.replace(Path(folder, "targets.json"), json.dumps(list(_targets())).encode())
            ask = (program("promtool"), "query", "instant", "--format=json", f"http://{_ADDRESS}", text)
            return list(json.loads(run(*inside, *ask)))

        Path(folder, "config.yaml").write_text(json.dumps(config))
        flags = ("--config.file=config.yaml", "--storage.tsdb.path=data", f"--web.listen-address={_ADDRESS}")
        with background(Path(folder), *inside, str(program("prometheus")), *flags):
            until("Prometheus to find a target", lambda: query("up"), every=1)
            yield query
