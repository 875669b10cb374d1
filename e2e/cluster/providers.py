"""The two ways to get two nodes."""

import os
import platform
import shutil
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from e2e.cluster import buildah, control_plane, machines, tools
from e2e.cluster.images import Image
from e2e.cluster.nodes import NODES
from e2e.cluster.shell import CHECKOUT, KUBECONFIG, STATE, Unavailable, announce, run, succeeds
from nrl_api.schema import yaml_text


class Provider(Protocol):
    name: str

    def prepare(self) -> None:
        """Installs what it needs."""

    def running(self) -> bool: ...

    def start(self) -> None: ...

    def load(self, image: Image, only: str | None = None) -> None:
        """Builds the image if need be, and puts it on every node, or `only` on the one."""

    def stop(self) -> None: ...


class Kind:
    name = "kind"
    _cluster = f"--name=nrl-{zlib.crc32(bytes(CHECKOUT)):08x}"

    def prepare(self) -> None:
        tools.from_conda("kind", ["kubernetes-kind=0.31.0"])

    def running(self) -> bool:
        return succeeds("kubectl", f"--kubeconfig={KUBECONFIG}", "get", "--raw=/readyz")

    def start(self) -> None:
        read_only = {CHECKOUT: False} | ({Path(sys.base_prefix): True} if sys.platform == "linux" else {})
        mounts = [
            {"hostPath": str(path), "containerPath": str(path), "readOnly": flag} for path, flag in read_only.items()
        ]
        untainted = "kind: InitConfiguration\nnodeRegistration: {taints: []}"
        nodes = [
            {"role": "control-plane", "extraMounts": mounts, "kubeadmConfigPatches": [untainted]},
            {"role": "worker", "extraMounts": mounts},
        ]
        config = yaml_text.dump({"apiVersion": "kind.x-k8s.io/v1alpha4", "kind": "Cluster", "nodes": nodes})
        run("kind", "create", "cluster", self._cluster, f"--kubeconfig={KUBECONFIG}", "--config=-", data=config)

    def load(self, image: Image, only: str | None = None) -> None:
        if not succeeds("docker", "image", "inspect", image.reference):
            announce(f"Building {image.reference}")
            run("docker", "build", f"--file={image.dockerfile}", f"--tag={image.reference}", image.context)
        run("kind", "load", "docker-image", self._cluster, image.reference, *([f"--nodes={only}"] if only else []))

    def stop(self) -> None:
        self.prepare()
        run("kind", "delete", "cluster", self._cluster, f"--kubeconfig={KUBECONFIG}")


class Namespaces:
    name = "namespaces"
    _machines = (*(node.machine for node in NODES), control_plane.DOOR, control_plane.CONTROL)

    def prepare(self) -> None:
        servers = [f"kubernetes-{part}={tools.KUBERNETES}" for part in ("server", "node")]
        tools.from_conda("servers", [*servers, "etcd", "coredns"])
        programs = ("containerd", "runc", "iptables", "ipset", "conntrack", "socat", "tini", "buildah", "debootstrap")
        tools.from_apt(
            {name: name for name in programs}
            | {
                "iproute2": "ip",
                "containernetworking-plugins": "/usr/lib/cni/bridge",
                "busybox-static": "/usr/share/doc/busybox-static/copyright",
                "debian-archive-keyring": "/usr/share/keyrings/debian-archive-keyring.gpg",
            }
        )
        buildah.base()
        tools.kube_router()

    def running(self) -> bool:
        return all(machine.pid() for machine in self._machines)

    def start(self) -> None:
        machines.HOME.mkdir(mode=0o700)
        shutil.copy(shutil.which("busybox") or "busybox", machines.HOME)
        pause = Image.of("pause", Path(__file__).with_name("pause.Dockerfile"), machines.HOME)
        buildah.archive(pause)
        control_plane.start()
        for node in NODES:
            node.start(pause.reference)
        self.load(pause)

    def load(self, image: Image, only: str | None = None) -> None:
        if lacking := [node for node in NODES if only in (None, node.machine.name) and not node.has(image.reference)]:
            archive = buildah.archive(image)
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda node: node.load(archive), lacking))

    def stop(self) -> None:
        for machine in self._machines:
            machine.stop()
        if machines.HOME.exists():
            shutil.rmtree(machines.HOME)


_CHOICE = STATE / "provider"


def expected_to_work() -> bool:
    return sys.platform == "linux" and platform.machine() == "x86_64" and os.geteuid() == 0


def current() -> Provider | None:
    if not _CHOICE.exists():
        return None
    return Kind() if _CHOICE.read_text() == Kind.name else Namespaces()


def choose() -> Provider:
    provider: Provider
    if succeeds("docker", "info"):
        provider = Kind()
    elif not expected_to_work():
        raise Unavailable("Docker does not work here, and a cluster without it needs root on x86-64 Linux")
    elif not succeeds("unshare", "--net", "--pid", "--fork", "--mount-proc", "--cgroup", "true"):
        raise Unavailable("Docker does not work here, and this root may not make Linux namespaces")
    else:
        provider = Namespaces()
    _CHOICE.write_text(provider.name)
    return provider


def forget() -> None:
    _CHOICE.unlink(missing_ok=True)
    KUBECONFIG.unlink(missing_ok=True)
