"""gloo stands in for NCCL, and works directly on the device's memory."""

import inspect
import threading

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.simulated_gpu import counters
from tests.simulated_gpu.dispatcher import operator, replace_kernel
from tests.simulated_gpu.launch import Call
from tests.simulated_gpu.memory import CPU, host_view

# Each side may post its send before its receive, so these cannot be waited for at once.
_POINT_TO_POINT = {"c10d::send", "c10d::recv_", "c10d::recv_any_source_"}


def install():
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        if name.startswith("c10d::"):
            replace_kernel(name, _collective(name))
    c10d._new_process_group_helper = _with_gloo(c10d._new_process_group_helper)
    dist.ProcessGroupNCCL = c10d.ProcessGroupNCCL = ProcessGroupNCCL


def _collective(name):
    def kernel(*args, **kwargs):
        counters.count("collectives", name.removeprefix("c10d::").strip("_"))
        call = Call()
        args = call.to_host(args)
        call.require_one_device(name)
        result = operator(name)(*args, **kwargs)
        if name in _POINT_TO_POINT:
            return _awaited_in_background(result)
        work = result[-1] if isinstance(result, tuple) else result
        if work is not None:
            dist.Work.unbox(work).wait()
        return call.to_device(result)

    return kernel


def _awaited_in_background(work):
    """Makes work that can be waited for twice, as Transformer Engine does. gloo's would wait for a second message."""
    done = torch.futures.Future()

    def wait():
        try:
            dist.Work.unbox(work).wait()
        except RuntimeError as error:
            done.set_exception(error)
        else:
            done.set_result([])

    threading.Thread(target=wait, daemon=True).start()
    return torch._C._distributed_c10d._create_work_from_future(done).boxed()


def _with_gloo(make_group):
    """The group keeps the name of the backend that was asked for, since libraries choose a device by it."""
    signature = inspect.signature(make_group)

    def make(*args, **kwargs):
        arguments = signature.bind(*args, **kwargs).arguments
        backend = arguments["backend"]
        if "nccl" not in c10d.BackendConfig(backend).get_device_backend_map().values():
            return make_group(**arguments)
        stand_in = {"backend": c10d.Backend("gloo"), "backend_options": None, "device_id": None}
        group, store = make_group(**arguments | stand_in)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = backend, store
        return group, store

    return make


class ProcessGroupNCCL:
    """Stands in for a group that is made directly, outside torch's registry. Such a group only broadcasts."""

    Options = c10d.ProcessGroupNCCL.Options
    _aborted = []  # noqa: RUF012 (gloo's destructor would wait for the members that are lost)

    def __init__(self, store, rank, size, options):
        self._gloo = c10d.ProcessGroupGloo(store, rank, size, options._timeout)

    def broadcast(self, tensors, options):
        if any(tensor.device == CPU for tensor in tensors):
            raise ValueError("Tensors must be CUDA and dense")
        counters.count("collectives", "broadcast")
        return self._gloo.broadcast([host_view(tensor) for tensor in tensors], options)

    def abort(self):
        self._aborted.append(self._gloo)
