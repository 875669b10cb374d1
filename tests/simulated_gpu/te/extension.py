"""The module that takes the place of `transformer_engine_torch`.

Transformer Engine imports hundreds of names from it. Any name can be imported; a function without a stand-in raises
when it is called. To add one, decorate a function of CPU tensors that has the name and arguments of the C++ function.
"""

from enum import IntEnum
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import torch

from tests.simulated_gpu.launch import launch

module = module_from_spec(ModuleSpec("transformer_engine_torch", None))


def compiled(function):
    """Each call counts as one kernel launch."""
    name = function.__name__
    setattr(module, name, lambda *args, **kwargs: launch(f"te.{name}", function, args, kwargs))
    return function


class _OpenEnum(type):
    """A class that has any member that is asked for, each with the next number."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        member = cls()
        member.name = name
        member.value = sum(isinstance(value, cls) for value in vars(cls).values())
        setattr(cls, name, member)
        return member


def _placeholder(name):
    if name.startswith("_"):
        raise AttributeError(name)

    def missing(*_args, **_kwargs):
        raise NotImplementedError(f"the simulated GPU has no stand-in for transformer_engine_torch.{name}")

    is_class = name[0].isupper()
    setattr(module, name, _OpenEnum(name, (), {"__int__": lambda member: member.value}) if is_class else missing)
    return getattr(module, name)


def lend_placeholders(importer):
    """Adds placeholders to a module that takes `*` from this one, and so got only the names that existed by then."""
    importer.__getattr__ = lambda name: getattr(module, name)


module.__getattr__ = _placeholder

# Transformer Engine checks that these two have exactly the members that it knows.
module.DType = IntEnum(
    "DType",
    "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0 kFloat4E2M1 kFloat8UE5M3",
)
module.NVTE_Fused_Attn_Backend = IntEnum(
    "NVTE_Fused_Attn_Backend", {"NVTE_No_Backend": -1, "NVTE_F16_arbitrary_seqlen": 1, "NVTE_FP8": 2}
)
DTYPES = {
    module.DType.kFloat32: torch.float32,
    module.DType.kFloat16: torch.float16,
    module.DType.kBFloat16: torch.bfloat16,
}

# The versions in requirements/cuda.txt.
module.get_cudnn_version = lambda: 92000
module.get_cublasLt_version = lambda: 130202
module.get_num_cublas_streams = lambda: 4


def _bulk_allocate(shapes, dtypes, device=None, alignments=None):
    return [
        torch.empty(shape, dtype=dtype, device=device or "cuda") for shape, dtype in zip(shapes, dtypes, strict=True)
    ]


module.bulk_allocate = _bulk_allocate
