"""The functions of cuda/*.c that Python calls."""

import ctypes

from tests.simulated_gpu.build import RUNTIME

runtime = ctypes.CDLL(RUNTIME)
runtime.poison.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
runtime.queue_copy.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
runtime.note_copy_to_host.argtypes = [ctypes.c_size_t]
runtime.machine_bytes_to_host.restype = ctypes.c_size_t
runtime.is_pinned.argtypes = [ctypes.c_void_p]
runtime.is_pinned.restype = ctypes.c_bool
