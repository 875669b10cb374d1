"""The nodes of the namespace cluster: containerd, a kubelet, kube-proxy and kube-router each."""

import json
import shlex
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from e2e.cluster import cgroups, tools
from e2e.cluster.control_plane import ADDRESS, ADMIN, BRIDGE, CONTROL, PKI, SERVICES
from e2e.cluster.machines import NamespaceMachine
from e2e.cluster.shell import CHECKOUT, run, succeeds, until

_PODS = "10.245.0.0/16"
# kube-router begins by rewriting the filter table. That can delete the chains that kube-proxy has just made, and
# kube-proxy then writes no rules for minutes. So this script runs its arguments only once those rules are in place.
_AFTER_KUBE_PROXY = """
until iptables --table=nat --list-rules KUBE-SERVICES 2>/dev/null | grep --quiet default/kubernetes; do sleep 0.5; done
exec "$@"
"""


@dataclass(frozen=True)
class ClusterNode:
    """A worker node of the namespace cluster."""

    number: int

    @property
    def machine(self) -> NamespaceMachine:
        return NamespaceMachine(f"node{self.number}")

    @property
    def address(self) -> str:
        return f"{ADDRESS}{self.number}"

    @property
    def mac(self) -> str:
        """Its MAC address, which is the same at every boot, since its neighbours remember it."""
        return f"02:00:00:00:00:1{self.number}"

    @property
    def pod_cidr(self) -> str:
        return _PODS.replace("0.0/16", f"{self.number}.0/24")

    def start(self, pause_image: str) -> None:
        self._configure(pause_image)
        self.boot()

    def boot(self) -> None:
        """Starts the node from what is on its disk, and waits for containerd."""
        machine = self.machine
        (machine.home / "wired").unlink(missing_ok=True)
        log = machine.home / "containerd.log"
        if log.exists():  # A new one shows that the node's mounts are in place.
            log.replace(log.with_suffix(".previous.log"))
        hierarchies = "" if cgroups.UNIFIED else " ".join(cgroups.hierarchies())
        setup = f"""
echo {machine.name} >/proc/sys/kernel/hostname
hierarchies={shlex.quote(hierarchies)}
source {shlex.quote(str(Path(__file__).with_name("node.sh")))}
until [ -e wired ]; do sleep 0.1; done
"""
        # These are machine-wide, so kube-proxy must leave them unchanged.
        conntrack_settings = ("max-per-core", "tcp-timeout-established", "tcp-timeout-close-wait")
        programs = {
            "containerd": ["containerd", "--config=containerd.toml"],
            "kubelet": ["kubelet", "--config=kubelet.json", f"--kubeconfig={ADMIN}", f"--node-ip={self.address}"],
            "proxy": [
                "kube-proxy",
                f"--kubeconfig={ADMIN}",
                f"--cluster-cidr={_PODS}",
                "--oom-score-adj=0",
                *(f"--conntrack-{setting}=0" for setting in conntrack_settings),
            ],
            "policies": [
                *("sh", "-c", _AFTER_KUBE_PROXY, "sh"),
                str(tools.kube_router()),
                f"--kubeconfig={ADMIN}",
                f"--service-cluster-ip-range={SERVICES}",
                "--run-firewall",
                "--run-router=false",
                "--run-service-proxy=false",
                "--health-port=0",
            ],
        }
        groups = cgroups.create(f"nrl-{zlib.crc32(bytes(CHECKOUT)):08x}-{machine.name}")
        machine.start(["net", "uts", "ipc", "cgroup"], setup, programs, groups)
        self._wire()
        until(f"containerd; its log is in {machine.home}", log.exists)
        until(f"containerd; its log is in {machine.home}", lambda: self._ctr("version"))

    def cut_power(self) -> None:
        """Kills the node. Its link goes first, or the kernel would tell every peer that its connection has closed."""
        succeeds(*CONTROL.enter("net"), "ip", "link", "delete", self.machine.name)  # A dead node has none.
        self.machine.stop()

    def pause_network_policies(self) -> None:
        """Freezes the node's kube-router for good, so that no change of a policy or a pod gives it work."""
        for process in psutil.Process(self.machine.pid()).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.cmdline()[:1] == [str(tools.kube_router())]:
                    process.suspend()

    def has_image(self, image: str) -> bool:
        return image in self._ctr("images", "list", "--quiet").split()

    def load(self, archive: Path) -> None:
        self._ctr("images", "import", archive)

    def signal(self, container: str, name: str) -> None:
        """Sends a signal to every process in a container."""
        self._ctr("tasks", "kill", "--all", f"--signal={name}", container)

    def _ctr(self, *arguments: str | Path) -> str:
        return run(*self.machine.enter("mount", "pid"), "ctr", "--namespace=k8s.io", *arguments)

    def _wire(self) -> None:
        """Connects the node to the control plane's bridge, and lets its boot go on."""
        name = self.machine.name
        bridge_commands = [
            f"link add {name} up master {BRIDGE} type veth peer name eth0 netns {self.machine.pid()}",
            f"route replace {self.pod_cidr} via {self.address}",
        ]
        node_commands = [
            "link set lo up",
            f"link set eth0 address {self.mac} up",
            f"address add {self.address}/24 dev eth0",
            f"route add default via {ADDRESS}",
            *(f"route add {other.pod_cidr} via {other.address}" for other in NODES if other != self),
        ]
        for machine, commands in ((CONTROL, bridge_commands), (self.machine, node_commands)):
            run(*machine.enter("net"), "ip", "-batch", "-", data="\n".join([*commands, ""]))
        (self.machine.home / "wired").touch()

    def _configure(self, pause_image: str) -> None:
        home = self.machine.home
        (home / "cni").mkdir(parents=True)
        addresses = {"type": "host-local", "subnet": self.pod_cidr}
        bridge = {"type": "bridge", "isDefaultGateway": True, "hairpinMode": True, "ipam": addresses}
        (home / "cni" / "pods.conflist").write_text(
            json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]})
        )
        cni = f'{{bin_dir = "/usr/lib/cni", conf_dir = {json.dumps(str(home / "cni"))}}}'
        (home / "containerd.toml").write_text(f"""\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
cni = {cni}
restrict_oom_score_adj = true
sandbox_image = "{pause_image}"
""")
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": str(PKI / "ca.crt")}},
            "clusterDomain": "cluster.local",
            "clusterDNS": [ADDRESS],
            "resolvConf": "",
            "volumePluginDir": str(home / "plugins"),
            # The node is a guest on someone's machine, whose swap, disk and kernel are not its business.
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "featureGates": {"KubeletInUserNamespace": True},
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi"},
        }
        (home / "kubelet.json").write_text(json.dumps(kubelet))


NODES = (ClusterNode(1), ClusterNode(2))
