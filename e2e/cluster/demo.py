"""`make demo`: trains the quickstart, and checks that it learned."""

import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from e2e.cluster import lifecycle
from e2e.cluster.shell import CHECKOUT, KUBECONFIG, STATE, WORKSPACE, Unavailable, announce, kubectl
from nrl_api.spec.pods import STORAGE_PATH
from nrl_api.storage.run_directory import RunDirectory

REQUIRED_GAIN = 0.4
_MANIFEST = CHECKOUT / "examples" / "quickstart.yaml"
_LAUNCH = (Path(sys.executable).with_name("kubectl-nrl"), "launch", f"--filename={_MANIFEST}")


def demo() -> None:
    try:
        lifecycle.up()
    except Unavailable as reason:
        lifecycle.down()
        announce(f"No cluster can start here: {reason}. Training the same manifest with --local")
        judge(_train_locally())
    else:
        judge(train_on_cluster())
        print(f"The cluster stays up until `make cluster-down`. To use it:\n\n  {usage()}\n  kubectl nrl list")


def usage() -> str:
    programs = f"{CHECKOUT / '.venv' / 'bin'}{os.pathsep}{Path(shutil.which('kubectl') or '').parent}"
    return f'export KUBECONFIG={shlex.quote(str(KUBECONFIG))} PATH={shlex.quote(programs)}{os.pathsep}"$PATH"'


def on_host(path_in_pod: str) -> Path:
    return WORKSPACE / Path(path_in_pod).relative_to(STORAGE_PATH)


def train_on_cluster(*settings: str) -> Path:
    announce(f"Training {_MANIFEST.relative_to(CHECKOUT)}. To watch it: {usage()}; kubectl get rlrun --watch")
    kubectl("delete", "rlrun/quickstart", "--ignore-not-found")
    subprocess.run([*_LAUNCH, "--follow", f"--kubeconfig={KUBECONFIG}", *(f"--set={s}" for s in settings)], check=True)
    print(kubectl("get", "rlrun/quickstart"))
    return on_host(json.loads(kubectl("get", "rlrun/quickstart", "--output=json"))["status"]["runDirectory"])


def _train_locally() -> Path:
    folder = STATE / "quickstart"
    shutil.rmtree(folder, ignore_errors=True)
    engine = [] if sys.platform == "linux" else ["--set=rollout.engine=transformers"]
    subprocess.run([*_LAUNCH, "--local", f"--output={folder}", *engine], check=True)
    return folder


def judge(folder: Path) -> None:
    rewards = [row["reward"] for row in RunDirectory(folder).metrics()]
    first = statistics.fmean(rewards[:3])
    last = statistics.fmean(rewards[-3:])
    print(f"Mean reward: {first:.2f} in the first three steps, {last:.2f} in the last three. The run is in {folder}")
    if last - first < REQUIRED_GAIN:
        sys.exit(f"error: the reward rose by less than {REQUIRED_GAIN}")
