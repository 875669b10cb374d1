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
from e2e.cluster.images import ContainerImage
from e2e.cluster.nodes import NODES
from e2e.cluster.shell import CHECKOUT, KUBECONFIG, STATE, ClusterUnavailable, announce, run, succeeds
from nrl_api.schema import yaml_text


class ClusterProvider(Protocol):
    """A way to start and stop two nodes, and to put images on them."""

    name: str

    def prepare(self) -> None:
        """Installs what it needs."""

    def running(self) -> bool: ...

    def start(self) -> None: ...

    def load(self, image: ContainerImage, only: str | None = None) -> None:
        """Builds the image if need be, and puts it on every node, or `only` on the one."""

    def stop(self) -> None: ...


class KindProvider:
    """Runs the nodes as Docker containers, with kind."""

    name = "kind"
    _cluster = f"--name=nrl-{zlib.crc32(bytes(CHECKOUT)):08x}"

    def prepare(self) -> None:
        tools.from_conda("kind", ["kubernetes-kind=0.31.0"])

    def running(self) -> bool:
        return succeeds("kubectl", f"--kubeconfig={KUBECONFIG}", "get", "--raw=/readyz")

    def start(self) -> None:
        read_only = {CHECKOUT: False}
        if sys.platform == "linux":
            read_only[Path(sys.base_prefix)] = True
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

    def load(self, image: ContainerImage, only: str | None = None) -> None:
        if not succeeds("docker", "image", "inspect", image.reference):
            announce(f"Building {image.reference}")
            run("docker", "build", f"--file={image.dockerfile}", f"--tag={image.reference}", image.context)
        node_flags = [f"--nodes={only}"] if only else []
        run("kind", "load", "docker-image", self._cluster, image.reference, *node_flags)

    def stop(self) -> None:
        self.prepare()
        run("kind", "delete", "cluster", self._cluster, f"--kubeconfig={KUBECONFIG}")


class NamespaceProvider:
    """Runs the nodes in Linux namespaces, which needs root and no Docker."""

    name = "namespaces"
    _machines = (*(node.machine for node in NODES), control_plane.API_PROXY, control_plane.CONTROL)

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
        buildah.build_base()
        tools.kube_router()

    def running(self) -> bool:
        return all(machine.pid() for machine in self._machines)

    def start(self) -> None:
        machines.HOME.mkdir(mode=0o700)
        shutil.copy(shutil.which("busybox") or "busybox", machines.HOME)
        pause = ContainerImage.of("pause", Path(__file__).with_name("pause.Dockerfile"), machines.HOME)
        buildah.archive(pause)
        control_plane.start()
        for node in NODES:
            node.start(pause.reference)
        self.load(pause)

    def load(self, image: ContainerImage, only: str | None = None) -> None:
        if nodes := [
            node for node in NODES if only in (None, node.machine.name) and not node.has_image(image.reference)
        ]:
            archive = buildah.archive(image)
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda node: node.load(archive), nodes))

    def stop(self) -> None:
        for machine in self._machines:
            machine.stop()
        if machines.HOME.exists():
            shutil.rmtree(machines.HOME)


_CHOICE_FILE = STATE / "provider"


def expected_to_work() -> bool:
    """Whether this machine should be able to run a cluster even without Docker."""
    return sys.platform == "linux" and platform.machine() == "x86_64" and os.geteuid() == 0


def current() -> ClusterProvider | None:
    """Returns the provider that started the cluster, if one did."""
    if not _CHOICE_FILE.exists():
        return None
    return KindProvider() if _CHOICE_FILE.read_text() == KindProvider.name else NamespaceProvider()


def choose() -> ClusterProvider:
    """Returns the provider that works here, and records it for `current`."""
    provider: ClusterProvider
    if succeeds("docker", "info"):
        provider = KindProvider()
    elif not expected_to_work():
        raise ClusterUnavailable("Docker does not work here, and a cluster without it needs root on x86-64 Linux")
    elif not succeeds("unshare", "--net", "--pid", "--fork", "--mount-proc", "--cgroup", "true"):
        raise ClusterUnavailable("Docker does not work here, and this root may not make Linux namespaces")
    else:
        provider = NamespaceProvider()
    _CHOICE_FILE.write_text(provider.name)
    return provider


def forget() -> None:
    _CHOICE_FILE.unlink(missing_ok=True)
    KUBECONFIG.unlink(missing_ok=True)
