"""Adapts each library as it is imported, so that a process pays only for those that it uses."""

import sys
from importlib import import_module
from importlib.util import find_spec

# After the module on the left has run, `install()` of ours on the right is called.
ADAPTERS = {
    "torch": ["dispatcher", "collectives"],
    "transformer_engine.common": ["te"],
    "triton.runtime.interpreter": ["triton_interpreter"],
    "vllm": ["vllm_adapter"],
}


class _AfterImport:
    """A finder that finds nothing itself, and adds a step to the loader that the other finders choose."""

    def __init__(self, name, callback):
        self._name = name
        self._callback = callback
        self._searching = False

    def find_spec(self, name, path=None, target=None):
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec:
            run = spec.loader.exec_module

            def run_and_adapt(module):
                run(module)
                self._callback(module)

            spec.loader.exec_module = run_and_adapt
        return spec


def after_import(name, callback):
    """Calls back with the module as soon as it has been imported."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, callback))


def _adapt(module):
    for adapter in ADAPTERS[module.__name__]:
        if find_spec(name := f"tests.simulated_gpu.{adapter}"):
            import_module(name).install()


def install():
    for name in ADAPTERS:
        after_import(name, _adapt)
