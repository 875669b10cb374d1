"""Runs a function of CPU tensors as if it were a CUDA kernel."""

import torch

from tests.simulated_gpu import counters
from tests.simulated_gpu.memory import CPU, device_copy, host_view


def launch(name, function, args, kwargs, *, mixes_devices=False):
    """The function sees the CUDA tensors among the arguments as CPU tensors, and those that it returns go back."""
    counters.count("launches", name)
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowAutograd():
        call = Call()
        args = call.to_host(args)
        kwargs = {key: call.to_host(value) for key, value in kwargs.items()}
        if not mixes_devices:
            call.require_one_device(name)
        result = function(*args, **kwargs)
        call.follow_resizes()
        return call.to_device(result)


class Call:
    """The tensors of one call, on their way to the host and back."""

    def __init__(self):
        self._tensors = {}  # By the id of the host's view: that view, and the CUDA tensor.
        self._devices = []

    def to_host(self, value):
        if isinstance(value, torch.Tensor):
            if value.is_cuda or (value.dim() and value.numel()):  # A scalar on the host is passed by value.
                self._devices.append(value.device)
            if not value.is_cuda:
                return value
            view = host_view(value)
            self._tensors[id(view)] = view, value
            return view
        if type(value) in (list, tuple):
            return type(value)(map(self.to_host, value))
        if isinstance(value, torch.device) and value.type == "cuda":
            self._devices.append(torch.device("cuda", torch.cuda._get_device_index(value, optional=True)))
            return CPU
        return value

    def require_one_device(self, name):
        if len(set(self._devices)) > 1:
            devices = " and ".join(sorted(set(map(str, self._devices))))
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} was given {devices}")

    def follow_resizes(self):
        """A kernel may resize its `out` argument."""
        for view, tensor in self._tensors.values():
            if view.shape != tensor.shape:
                contents = view.clone()
                host_view(tensor.resize_(view.shape)).copy_(contents)

    def to_device(self, value):
        if isinstance(value, torch.Tensor):
            if id(value) in self._tensors:
                return self._tensors[id(value)][1]
            device = next((device for device in self._devices if device.type == "cuda"), torch.device("cuda"))
            return device_copy(value, device)
        if isinstance(value, list):
            return list(map(self.to_device, value))
        if isinstance(value, tuple):
            return tuple(map(self.to_device, value))
        return value
