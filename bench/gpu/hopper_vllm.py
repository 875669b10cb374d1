"""vLLM for a Hopper GPU alone, which is small enough for the bundle. Its wheel has kernels for seven architectures."""

import re
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path

# What an engine imports, and a bare machine lacks.
LIBRARIES = (
    "apache-tvm-ffi",
    "cachetools",
    "cbor2",
    "compressed-tensors",
    "fastapi",
    "httpcore2",
    "httpx2",
    "llguidance",
    "loguru",
    "msgspec",
    "openai",
    "oss-harmony",
    "partial-json-parser",
    "pybase64",
    "pyzmq",
    "sniffio",
    "starlette",
    "truststore",
    "vllm",
    "xgrammar",
)
# vLLM does without these: the Rust server, FlashAttention 2, DeepGEMM, and kernels for other GPUs or single families.
_UNUSED = (
    "vllm-rs",
    "vllm_flash_attn/_vllm_fa2_C.*",
    "third_party/deep_gemm",
    "third_party/fmha_sm100",
    "_deepselect_C.*",
    "_flashkda_C.*",
    "_qutlass_C.*",
)
_TRIMMED = ("_C_stable_libtorch.abi3.so", "_moe_C_stable_libtorch.abi3.so")
_HOPPER = 90
# A fat binary begins with its magic number, its version, the size of this header, and the size of its entries.
_FATBIN_HEADER = re.compile(rb"\x50\xed\x55\xba\x01\x00\x10\x00(.{8})", re.DOTALL)
_ENTRY_HEADER = struct.Struct("<H2xIQ12xI")  # The kind, the sizes of this header and of the code, and the architecture.
_MACHINE_CODE = 2  # The other kind is PTX.


def trim(package: Path) -> None:
    """Shrinks an installed vLLM. Its Python and its kernels for Hopper stay as they are."""
    for pattern in _UNUSED:
        for path in package.glob(pattern):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
    for name in _TRIMMED:
        _blank_other_architectures(package / name)


def _blank_other_architectures(library: Path) -> None:
    """Overwrites the code with zeros, which take no room in an archive and leave every offset valid."""
    original = library.read_bytes()
    blanked = bytearray(original)
    for code in _other_code(original):
        blanked[code] = bytes(code.stop - code.start)
    library.write_bytes(blanked)


def _other_code(library: bytes) -> Iterator[slice]:
    """Yields where the library's fat binaries have anything but Hopper's machine code."""
    for header in _FATBIN_HEADER.finditer(library):
        position = header.end()
        end = position + int.from_bytes(header[1], "little")
        while position < end:
            kind, header_size, code_size, architecture = _ENTRY_HEADER.unpack_from(library, position)
            code = slice(position + header_size, position + header_size + code_size)
            if (kind, architecture) != (_MACHINE_CODE, _HOPPER):
                yield code
            position = code.stop
