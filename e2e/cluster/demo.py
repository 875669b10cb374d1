"""Implements `make demo`, which trains the quickstart, and checks that it learned."""

import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from e2e.cluster import lifecycle
from e2e.cluster.shell import CHECKOUT, KUBECONFIG, STATE, WORKSPACE, ClusterUnavailable, announce, kubectl
from nrl_api.spec.pods import STORAGE_PATH
from nrl_api.storage.run_directory import RunDirectory

REQUIRED_GAIN = 0.4
_MANIFEST = CHECKOUT / "examples" / "quickstart.yaml"
_LAUNCH = (Path(sys.executable).with_name("kubectl-nrl"), "launch", f"--filename={_MANIFEST}")


def demo() -> None:
    """Trains on the cluster, or with --local where no cluster can start."""
    try:
        lifecycle.up()
    except ClusterUnavailable as reason:
        lifecycle.down()
        announce(f"No cluster can start here: {reason}. Training the same manifest with --local")
        require_learning(_train_locally())
    else:
        require_learning(train_on_cluster())
        print(f"The cluster stays up until `make cluster-down`. To use it:\n\n  {shell_setup()}\n  kubectl nrl list")


def shell_setup() -> str:
    """Returns the line that points a shell at the cluster and the plugin."""
    path = f"{CHECKOUT / '.venv' / 'bin'}{os.pathsep}{Path(shutil.which('kubectl') or '').parent}"
    return f'export KUBECONFIG={shlex.quote(str(KUBECONFIG))} PATH={shlex.quote(path)}{os.pathsep}"$PATH"'


def on_host(path_in_pod: str) -> Path:
    """Returns where this machine has a path of the pods' storage."""
    return WORKSPACE / Path(path_in_pod).relative_to(STORAGE_PATH)


def train_on_cluster(*settings: str) -> Path:
    """Trains the quickstart with these `--set` values, and returns its run directory."""
    announce(f"Training {_MANIFEST.relative_to(CHECKOUT)}. To watch it: {shell_setup()}; kubectl get rlrun --watch")
    kubectl("delete", "rlrun/quickstart", "--ignore-not-found")
    set_flags = [f"--set={setting}" for setting in settings]
    subprocess.run([*_LAUNCH, "--follow", f"--kubeconfig={KUBECONFIG}", *set_flags], check=True)
    print(kubectl("get", "rlrun/quickstart"))
    return on_host(json.loads(kubectl("get", "rlrun/quickstart", "--output=json"))["status"]["runDirectory"])


def _train_locally() -> Path:
    folder = STATE / "quickstart"
    shutil.rmtree(folder, ignore_errors=True)
    engine_flags = [] if sys.platform == "linux" else ["--set=rollout.engine=transformers"]
    subprocess.run([*_LAUNCH, "--local", f"--output={folder}", *engine_flags], check=True)
    return folder


def require_learning(folder: Path) -> None:
    """Exits with an error unless the run's reward rose by `REQUIRED_GAIN`."""
    rewards = [row["reward"] for row in RunDirectory(folder).metrics()]
    first = statistics.fmean(rewards[:3])
    last = statistics.fmean(rewards[-3:])
    print(f"Mean reward: {first:.2f} in the first three steps, {last:.2f} in the last three. The run is in {folder}")
    if last - first < REQUIRED_GAIN:
        sys.exit(f"error: the reward rose by less than {REQUIRED_GAIN}")
