"""The CUDA and NVML errors here are made up after their documentation, since no GPU has failed for us."""

import errno
import sys
from types import SimpleNamespace

import httpx
import pynvml
import pytest
import torch
from botocore.exceptions import ClientError
from ray.exceptions import ActorDiedError, RayTaskError
from s3fs.errors import translate_boto_error

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import SetupError, UserError
from nrl_pod.node_agent.xids import Xids
from nrl_trainer.failures import describe


def caused(error, by):
    error.__cause__ = by
    return error


def answer(code):
    return httpx.HTTPStatusError("hub", request=None, response=httpx.Response(code))


CASES = [
    (UserError("row 3 has no prompt"), "BadInput"),
    (caused(UserError("cannot download"), answer(401)), "BadInput"),
    (caused(UserError("cannot download"), answer(503)), "Storage"),
    (caused(UserError("cannot download"), caused(OSError(), httpx.ConnectTimeout("hub"))), "Storage"),
    (caused(UserError("cannot use"), PermissionError(errno.EACCES, "denied")), "BadInput"),
    (
        caused(UserError("cannot use"), translate_boto_error(ClientError({"Error": {"Code": "InternalError"}}, "Get"))),
        "Storage",
    ),
    (
        caused(
            UserError("cannot use"), translate_boto_error(ClientError({"Error": {"Code": "RequestTimeout"}}, "Get"))
        ),
        "Storage",
    ),
    (OSError(errno.ENOSPC, "full"), "Storage"),
    (caused(RetryableError("the reward failed"), ConnectionError("CUDA out of memory")), "Exception"),
    (RetryableError("the sync did not end", Cause.STALLED), "Stalled"),
    (SetupError("torch is not installed"), "BadSetup"),
    (ModuleNotFoundError("No module named 'x'"), "BadSetup"),
    (UserError("cannot import it: ModuleNotFoundError: No module named 'x'"), "BadSetup"),
    (KeyError("x"), "Exception"),
    (FloatingPointError("the gradient's norm is nan"), "NonFiniteLoss"),
    (MemoryError(), "OutOfHostMemory"),
    (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), "OutOfGpuMemory"),
    (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "GpuFault"),
    (RuntimeError("NCCL error: uncorrectable NVLink error detected"), "GpuFault"),
    (RuntimeError("CUDA error: an illegal memory access was encountered"), "Exception"),
    (torch.distributed.DistBackendError("NCCL communicator was aborted"), "Crashed"),
    (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"), "Crashed"),
]


@pytest.mark.parametrize(("error", "cause"), CASES, ids=lambda value: str(value)[:40])
def test_the_cause_is_the_same_from_the_driver_and_from_an_actor(error, cause):
    trace = "Traceback (most recent call last):\n  File 'a.py', line 1, in learn\nError"
    remote = describe(RayTaskError("learn", trace, error, "ray::Rank", 1, "10.1.2.3").as_instanceof_cause())
    assert describe(error).cause == cause
    assert describe(error).address is None
    assert remote.cause == cause
    assert remote.address == "10.1.2.3"


def test_a_known_fault_is_named():
    assert describe(torch.OutOfMemoryError("CUDA out of memory.")).signature == "CUDA out of memory"
    assert describe(KeyError("x")).signature is None


def test_several_problems_are_listed_as_far_as_the_status_has_room():
    one, two, many = (describe(UserError(*(f"fault\n{n}" for n in range(count)))) for count in (1, 2, 40))
    assert one.message == "fault 0"
    assert one.problems == []
    assert two.message == "2 problems: fault 0; fault 1"
    assert two.problems == ["fault 0", "fault 1"]
    assert many.message.startswith("40 problems: ")
    assert many.problems[14:] == ["fault 14", "and 25 more, which the log has"]


def test_a_dead_actor_is_a_crash():
    assert describe(ActorDiedError()).cause == "Crashed"


def test_only_the_xids_of_hardware_count(monkeypatch):
    """Against a fake NVML."""
    events = [13, 79, 43, 48]

    def next_event(*_):
        if not events:
            raise TimeoutError
        return SimpleNamespace(eventData=events.pop())

    fakes = {"nvmlInit": None, "nvmlEventSetCreate": "set", "nvmlDeviceGetCount": 2}
    for name, result in (fakes | dict.fromkeys(("nvmlDeviceGetHandleByIndex", "nvmlDeviceRegisterEvents"))).items():
        monkeypatch.setattr(pynvml, name, lambda *_, result=result: result)
    monkeypatch.setattr(pynvml, "nvmlEventSetWait_v2", next_event)
    monkeypatch.setattr(pynvml, "NVMLError", TimeoutError)
    xids = Xids()
    assert xids.faults() == xids.faults() == [48, 79]
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert Xids().faults() == []
