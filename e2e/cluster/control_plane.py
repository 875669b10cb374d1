"""The control plane of the namespace cluster. Its network joins the nodes, and leads nowhere else."""

import socket

from e2e.cluster.machines import HOME, NamespaceMachine
from e2e.cluster.shell import KUBECONFIG, kubectl, run, until
from e2e.cluster.tools import KUBERNETES
from nrl_api.schema import yaml_text

CONTROL = NamespaceMachine("control")
API_PROXY = NamespaceMachine("door")  # It forwards a port on loopback to the API server.
ADDRESS = "172.29.0.1"
BRIDGE = "lan"
_MAC = "02:00:00:00:00:01"  # Left alone, a bridge borrows a port's, and changes it when that node dies.
PKI = HOME / "pki"
ADMIN = PKI / "admin.conf"
SERVICES = "10.97.0.0/16"
_ETCD = "http://127.0.0.1:2379"


def _write_credentials(port: int) -> None:
    PKI.mkdir(parents=True)
    config = PKI / "kubeadm.yaml"
    version = {"apiVersion": "kubeadm.k8s.io/v1beta4"}
    cluster = {
        "kubernetesVersion": f"v{KUBERNETES}",
        "certificatesDir": str(PKI),
        "encryptionAlgorithm": "ECDSA-P256",
        "networking": {"serviceSubnet": SERVICES},
        "apiServer": {"certSANs": ["127.0.0.1"]},
    }
    config.write_text(
        yaml_text.dump(
            version | {"kind": "InitConfiguration", "localAPIEndpoint": {"advertiseAddress": ADDRESS}},
            version | {"kind": "ClusterConfiguration"} | cluster,
        )
    )
    for certificate in ("ca", "apiserver", "sa"):
        run("kubeadm", "init", "phase", "certs", certificate, f"--config={config}")
    run("kubeadm", "init", "phase", "certs", "apiserver-kubelet-client", f"--config={config}")
    admin = run("kubeadm", "kubeconfig", "user", f"--config={config}", "--client-name=admin", "--org=system:masters")
    ADMIN.write_text(admin)
    KUBECONFIG.touch(0o600)
    KUBECONFIG.write_text(admin.replace(f"{ADDRESS}:6443", f"127.0.0.1:{port}"))


def start() -> None:
    """Starts etcd, the API server, the controllers, the scheduler and DNS, and writes the kubeconfig."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    _write_credentials(port)
    CONTROL.home.mkdir()
    (CONTROL.home / "Corefile").write_text(
        f'. {{\n  bind {ADDRESS}\n  kubernetes cluster.local {{\n    kubeconfig "{ADMIN}"\n  }}\n}}\n'
    )
    network = f"""
ip link set lo up
ip link add {BRIDGE} up address {_MAC} type bridge
ip address add {ADDRESS}/24 dev {BRIDGE}
"""
    client_flags = (f"--kubeconfig={ADMIN}", "--leader-elect=false")
    programs = {
        "etcd": ["etcd", "--data-dir=etcd", f"--listen-client-urls={_ETCD}", f"--advertise-client-urls={_ETCD}"],
        "apiserver": [
            "env",
            "GOGC=400",  # It shares a few cores with everything, and would spend a third on garbage.
            "kube-apiserver",
            f"--etcd-servers={_ETCD}",
            f"--advertise-address={ADDRESS}",
            "--authorization-mode=RBAC",
            f"--service-cluster-ip-range={SERVICES}",
            f"--client-ca-file={PKI}/ca.crt",
            "--kubelet-preferred-address-types=InternalIP",
            f"--tls-cert-file={PKI}/apiserver.crt",
            f"--tls-private-key-file={PKI}/apiserver.key",
            f"--kubelet-client-certificate={PKI}/apiserver-kubelet-client.crt",
            f"--kubelet-client-key={PKI}/apiserver-kubelet-client.key",
            f"--service-account-key-file={PKI}/sa.pub",
            f"--service-account-signing-key-file={PKI}/sa.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--enable-aggregator-routing",  # No kube-proxy runs here, so webhooks are called at their pods.
        ],
        "controllers": [
            "kube-controller-manager",
            *client_flags,
            f"--root-ca-file={PKI}/ca.crt",
            f"--service-account-private-key-file={PKI}/sa.key",
            f"--flex-volume-plugin-dir={CONTROL.home}/plugins",
        ],
        "scheduler": ["kube-scheduler", *client_flags],
        "dns": ["coredns", "-conf", "Corefile"],
        # A socket file crosses network namespaces. Its path is relative, since it may not be long.
        "proxy": ["socat", "UNIX-LISTEN:api.sock,unlink-early,fork", "TCP:127.0.0.1:6443,nodelay"],
    }
    CONTROL.start(["net"], network, programs)
    listen = f"TCP-LISTEN:{port},bind=127.0.0.1,reuseaddr,fork,nodelay"
    API_PROXY.start([], "", {"proxy": ["socat", listen, f"UNIX-CONNECT:../{CONTROL.name}/api.sock"]})
    until(f"the API server; its log is in {CONTROL.home}", lambda: kubectl("get", "--raw=/readyz"))
    # kubeadm puts the API server's own client certificate in this group.
    kubectl(
        "create", "clusterrolebinding", "apiserver", "--clusterrole=cluster-admin", "--group=kubeadm:cluster-admins"
    )
