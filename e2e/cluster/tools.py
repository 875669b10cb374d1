"""Installs the programs that the cluster needs, once for each machine."""

import json
import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from e2e.cluster.shell import TOOLS, WORKSPACE, ClusterUnavailable, announce, run

KUBERNETES = "1.34.3"
KUBERAY = "v1.5.0"
KUEUE = "v0.17.0"
KUBE_ROUTER = "v2.1.0"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS = (f"kubernetes-client={KUBERNETES}", "kubernetes-helm=4.2.0")


def install_lock(name: str) -> FileLock:
    """The lock to hold while checking for a tool and installing it, since tests run in several processes."""
    return FileLock(TOOLS / "locks" / name)


def from_conda(name: str, packages: Sequence[str]) -> None:
    """Installs packages of conda-forge, and puts their programs on this process's PATH."""
    prefix = TOOLS / name
    stamp = prefix / "installed"
    package_list = " ".join(packages)
    with install_lock(name):
        if not stamp.exists() or stamp.read_text() != package_list:
            conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
            if not conda:
                raise ClusterUnavailable("micromamba is missing, and the cluster's programs come from conda-forge")
            announce(f"Installing {package_list}")
            shutil.rmtree(prefix, ignore_errors=True)
            run(conda, "create", "--yes", "--prefix", prefix, "--override-channels", "--channel=conda-forge", *packages)
            stamp.write_text(package_list)
    os.environ["PATH"] = f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"


def clients() -> None:
    """Installs kubectl and Helm."""
    from_conda("clients", CLIENTS)


def from_apt(packages: dict[str, str]) -> None:
    """Installs Debian's packages. `packages` gives, for each, a program or a file that shows it to be there."""
    missing = [
        name for name, marker in packages.items() if not shutil.which(marker) and not Path("/", marker).is_file()
    ]
    if not missing:
        return
    if not shutil.which("apt-get"):
        raise ClusterUnavailable(f"these are missing, and there is no apt-get to install them: {' '.join(missing)}")
    announce(f"Installing {' '.join(missing)}")
    install = ("apt-get", "install", "--yes", "--no-install-recommends", *missing)
    with install_lock("apt"):
        # With this, one unrelated source that is down does not stop us.
        run("sh", "-c", "apt-get update || true")
        run(*install, env={"DEBIAN_FRONTEND": "noninteractive"})


def kuberay() -> Path:
    """Builds KubeRay's operator, and returns its folder."""
    return _build_controller("kuberay", "github.com/ray-project/kuberay/ray-operator", KUBERAY, ".", "config")


def kueue() -> Path:
    """Builds Kueue's controller, and returns its folder."""
    return _build_controller("kueue", "sigs.k8s.io/kueue", KUEUE, "./cmd/kueue", "charts/kueue")


def kube_router() -> Path:
    """Returns the program that enforces NetworkPolicies. It uses ipset, while kind's needs a queue in nftables."""
    module = "github.com/cloudnativelabs/kube-router/v2"
    return _build_controller("kube-router", module, KUBE_ROUTER, "./cmd/kube-router", "daemonset") / "manager"


def _build_controller(name: str, module: str, version: str, package: str, manifests: str) -> Path:
    """Returns a folder with a Go module's program, built for Linux as `manager`, and its folder of manifests."""
    folder = TOOLS / f"{name}-{version}"
    if (folder / "manager").exists():
        return folder
    if not shutil.which("go"):
        from_conda("go", ["go-nocgo>=1.25"])
    announce(f"Building {name} {version}, which takes a few minutes once")
    source = Path(json.loads(run("go", "mod", "download", "-json", f"{module}@{version}"))["Dir"])
    shutil.copytree(source / manifests, folder / manifests, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for path in (folder / manifests, *(folder / manifests).rglob("*")):  # Go's cache is read-only.
        path.chmod(path.stat().st_mode | stat.S_IWUSR)
    build = ("go", "build", "-C", source, "-mod=readonly", "-ldflags=-s -w", "-o", folder / "manager.partial", package)
    run(*build, env={"CGO_ENABLED": "0", "GOOS": "linux"})
    (folder / "manager.partial").rename(folder / "manager")
    return folder


def prepare_workspace() -> None:
    """Makes the folder behind the claim. Its cache gets the quickstart's model, since pods may have no route out."""
    from huggingface_hub import snapshot_download, utils

    from nrl_trainer.hub.file_patterns import patterns

    cache = WORKSPACE / "cache" / "huggingface" / "hub"
    if not any(cache.glob("*/snapshots/*/model.safetensors")):
        announce(f"Downloading {MODEL}")
        utils.disable_progress_bars()
        snapshot_download(MODEL, cache_dir=cache, **patterns())
    # Pods are not root, and fsGroup does nothing for a host path.
    for path in (WORKSPACE, *WORKSPACE.glob("cache/**/*"), WORKSPACE / "cache"):
        if path.stat().st_uid == os.geteuid():
            path.chmod(0o777 if path.is_dir() else 0o644)
