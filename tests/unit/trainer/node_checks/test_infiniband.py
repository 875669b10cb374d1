"""The check of lockable memory. A folder stands in for /dev/infiniband, and the limits are a real process's."""

import os
import resource
import subprocess
import sys

import pytest

from nrl_api.protocol.events import AttemptEnded
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.node_checks import infiniband
from tests.support.common import manifest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these devices")
KIB = 1024
WORKER = """
import resource, sys
from pathlib import Path
from nrl_trainer import failures
from nrl_trainer.node_checks import infiniband

infiniband.DEVICES, infiniband.PROCESS_STATUS = Path(sys.argv[1]), Path(sys.argv[1], "status")
resource.setrlimit(resource.RLIMIT_MEMLOCK, (16 * 1024, 64 * 1024))
try:
    infiniband.require_lockable_memory()
except Exception as error:
    print(failures.describe(error).model_dump_json())
else:
    print(resource.getrlimit(resource.RLIMIT_MEMLOCK)[0])
"""


@pytest.fixture
def devices(tmp_path, monkeypatch):
    (tmp_path / "uverbs0").touch()
    (tmp_path / "status").write_text("CapPrm:\t0000000000004000\nCapEff:\t0000000000000000\n")
    monkeypatch.setattr(infiniband, "DEVICES", tmp_path)
    monkeypatch.setattr(infiniband, "PROCESS_STATUS", tmp_path / "status")
    return tmp_path


def check_with_64_kib(devices, **variables):
    """In a process of its own, since a hard limit cannot be raised again."""
    return subprocess.check_output([sys.executable, "-c", WORKER, devices], env=os.environ | variables, text=True)


def test_too_little_ends_the_run_with_the_remedy(devices):
    result = AttemptEnded.model_validate_json(check_with_64_kib(devices))
    assert result.cause == "BadSetup"
    assert result.signature == "Too little lockable memory"
    assert f"The pod {os.uname().nodename} has" in result.message
    assert "may lock only 64 KiB" in result.message
    assert "LimitMEMLOCK=infinity" in result.message


def test_the_capability_is_enough_and_the_soft_limit_is_raised(devices):
    (devices / "status").write_text("CapEff:\t0000000000004000\n")
    assert int(check_with_64_kib(devices)) == 64 * KIB


@pytest.mark.parametrize("variables", [{"NCCL_IB_DISABLE": "1"}, {"NCCL_NET": "Socket"}])
def test_nccl_over_sockets_needs_none(devices, variables):
    assert int(check_with_64_kib(devices, **variables)) == 16 * KIB


def test_a_pod_without_the_device_needs_none(devices):
    (devices / "uverbs0").unlink()
    assert int(check_with_64_kib(devices)) == 16 * KIB


@pytest.mark.parametrize("hard", [resource.RLIM_INFINITY, 2**30])
def test_a_large_hard_limit_passes(devices, monkeypatch, hard):
    limits = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64 * KIB, hard))
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.append(new))
    infiniband.require_lockable_memory()
    assert limits == [(hard, hard)]


DISAGGREGATED = {"trainer": {"gpus": 8}, "rollout": {"gpus": 8}}


@pytest.mark.parametrize(
    ("changes", "crosses"),
    [
        ({"cluster": {"trainer": {"gpus": 8}}}, False),
        ({"cluster": {"trainer": {"gpus": 8, "replicas": 2}}}, True),
        ({"cluster": {"trainer": {"replicas": 2}}}, False),
        ({"cluster": DISAGGREGATED}, True),
        ({"cluster": DISAGGREGATED, "rollout": {"weightSync": {"method": "checkpoint"}}}, False),
        ({"cluster": {"trainer": {"gpus": 8}, "rollout": {}}}, False),
        ({"cluster": {"trainer": {"gpus": 8, "replicas": 2}}, "mode": "generate", "buffer": {"kind": "files"}}, False),
    ],
)
def test_only_nccl_between_pods_counts(changes, crosses):
    spec = TrainingSpec.model_validate(manifest(**changes)["spec"])
    assert infiniband.nccl_crosses_pods(spec) is crosses
