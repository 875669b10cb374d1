"""A worker's checks of itself. They run on GPUs where there are any."""

import os

import pytest
import ray
import torch
import torch.distributed as dist
from ray.exceptions import RayError

from nrl_api.errors import UserError
from nrl_trainer.actors.train_worker import TrainWorker
from nrl_trainer.failures import describe
from nrl_trainer.node_checks import device_checks, worker_checks
from tests.support.trainer.world import GPUS

FAILED = f"The pod {os.uname().nodename} failed its check of"


@pytest.fixture(autouse=True)
def unchecked():
    worker_checks.check_devices.cache_clear()


def failure(*arguments):
    with pytest.raises(UserError) as error:
        worker_checks.check_devices(*arguments)
    return describe(error.value)


@pytest.mark.parity
@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sound_devices_pass_and_nothing_stays_behind(count):
    if 0 < GPUS < count:
        pytest.skip(f"needs {count} GPUs")
    before = dict(os.environ), torch.cuda.is_initialized()
    worker_checks.check_devices(bool(GPUS), count)
    assert (dict(os.environ), torch.cuda.is_initialized(), dist.is_initialized()) == (*before, False)


def test_a_wrong_result_names_the_pod_and_the_check(monkeypatch):
    monkeypatch.setattr(device_checks.torch, "ones", torch.zeros)
    result = failure(False, 1)
    assert result.message == f"{FAILED} a CPU kernel: ArithmeticError: it computed 0.0 in place of 16"


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without GPUs")
def test_a_pod_without_a_driver_fails_at_the_cuda_kernel():
    result = failure(True, 1)
    assert result.message.startswith(f"{FAILED} a CUDA kernel: RuntimeError: Found no NVIDIA driver")
    assert result.cause == "BadSetup"
    assert result.signature == "No driver"


def test_a_process_that_aborts_is_named_and_the_other_is_not_waited_for(tmp_path, monkeypatch):
    """A stand-in for torch prints what cuDNN does before it aborts."""
    (tmp_path / "torch.py").write_text(
        "import os, sys, time\n"
        "if sys.argv[2] == '0': time.sleep(600)\n"
        "print('Checking a CUDA kernel\\nChecking cuDNN\\nUnable to load any of {libcudnn_ops.so.9}.')\n"
        "os.abort()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    result = failure(True, 2)
    assert result.message == f"{FAILED} cuDNN: Unable to load any of {{libcudnn_ops.so.9}}."
    assert result.cause == "BadSetup"
    assert result.signature == "Missing cuDNN"


def test_only_what_an_import_raises_is_blamed_on_the_imports(tmp_path, monkeypatch):
    (tmp_path / "faulty_library.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=f"{FAILED} its imports: OSError: undefined symbol"), worker_checks.importing():
        import faulty_library  # noqa: F401
    with pytest.raises(KeyError), worker_checks.importing():
        {}.popitem()


def test_a_rank_whose_torch_is_broken_says_so(world, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9: cannot open shared object file')")
    variables = {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    rank = ray.remote(TrainWorker).options(num_cpus=0, runtime_env={"env_vars": variables}).remote()
    with pytest.raises(RayError) as error:
        ray.get(rank.location.remote())
    result = describe(error.value)
    assert result.message == f"{FAILED} its imports: ImportError: libcudnn.so.9: cannot open shared object file"
    assert result.cause == "BadSetup"
    assert result.signature == "Missing cuDNN"


@pytest.mark.parity
def test_ranks_try_a_collective_before_they_load_the_model(world, tmp_path):
    def break_all_reduce(_, broken):
        """The sum that each rank gets is then its own number."""
        dist.all_reduce = (lambda _: None) if broken else dist.distributed_c10d.all_reduce

    (tmp_path / "config.json").write_text('{"model_type": "llama"}')  # It has no weights to load.
    ranks = [placed.actor for placed in world.ranks(2)]
    ray.get([rank.__ray_call__.remote(break_all_reduce, True) for rank in ranks])
    try:
        with pytest.raises(RayError) as error:
            world.trainer(tmp_path, 2)
    finally:
        ray.get([rank.__ray_call__.remote(break_all_reduce, False) for rank in ranks])
    result = describe(error.value)
    assert result.message.startswith(f"{FAILED} a collective: ArithmeticError")
    assert result.cause == "Crashed"
    assert result.address == "127.0.0.1"
