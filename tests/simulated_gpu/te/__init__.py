"""Transformer Engine's own Python, over stand-ins for its compiled module, `transformer_engine_torch`."""

import sys
from unittest.mock import MagicMock

from tests.simulated_gpu.imports import after_import


def install():
    """Runs once `transformer_engine.common` is imported, which is before anything asks for the compiled module."""
    from tests.simulated_gpu.te import attention, extension, layers  # noqa: F401 (they add to the extension)

    sys.modules["transformer_engine.common"].load_framework_extension = lambda _framework: None
    sys.modules["transformer_engine_torch"] = extension.module
    sys.modules["transformer_engine.pytorch.onnx_extensions"] = MagicMock()  # For export alone, and needs ONNX.
    after_import("transformer_engine.pytorch.cpp_extensions", extension.lend_placeholders)
