"""Python imports this as each simulated process starts. The checkout need not be on that process's path."""

import os
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location

_package = os.path.join(os.environ["SIMULATED_GPU_STARTUP"], os.pardir, "__init__.py")  # noqa: PTH118
_spec = spec_from_file_location("tests.simulated_gpu", os.path.normpath(_package))
sys.modules[_spec.name] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[_spec.name])
if packages := os.environ.get("SIMULATED_GPU_PACKAGES"):
    sys.path.append(packages)
import_module("tests.simulated_gpu.imports").install()
