"""What the simulation needs on disk: cuda/*.c as one library with NVIDIA's three names, and a few packages."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path

HERE = Path(__file__).parent
RUNTIME = "libcudart.so.13"
_OTHER_NAMES = ["libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1"]
_LAUNCHES = re.compile("Launch.*Kernel|GraphLaunch|BeginCapture")
_NOT_SUPPORTED = 801


def cache():
    """The folder for what is built or fetched once."""
    folder = Path(os.environ.get("NRL_TOOLS", sys.prefix)) / "simulated-gpu"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def made_once(name, make):
    """A folder of the cache, which `make` fills if it is missing. Several processes may ask at the same time."""
    folder = cache() / name
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=cache()) as scratch:
            temporary = Path(scratch) / name
            temporary.mkdir()
            make(temporary)
            with suppress(OSError):  # Another process was first.
                temporary.rename(folder)
    return folder


def libraries():
    """The folder that holds the library."""
    sources = [Path(__file__), *sorted((HERE / "cuda").iterdir())]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    return made_once(f"cuda-{digest[:16]}", _compile)


def cuda_image_package(name):
    """The folder that holds a package which only the CUDA image has, at the version pinned there."""
    pins = (HERE.parents[1] / "requirements/cuda.txt").read_text().split()
    (pin,) = (pin for pin in pins if pin.startswith(f"{name}=="))

    def install(folder):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
        subprocess.run([*pip, "--root-user-action=ignore", "--target", folder, pin], check=True)

    return made_once(pin.replace("==", "-"), install)


def _compile(folder):
    compiler = os.environ.get("CC", "cc")
    if not shutil.which(compiler):
        raise RuntimeError(f"the simulated GPU needs a C compiler, and there is no {compiler}; install gcc, or set CC")
    toolkit = Path(distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13"))
    (folder / "defaults.c").write_text(_defaults(toolkit))
    (folder / "versions").write_text(f"{RUNTIME} {{ global: *; }};")
    sources = [*(HERE / "cuda").glob("*.c"), "defaults.c"]
    linking = f"-Wl,-soname,{RUNTIME},--version-script,versions,-Bsymbolic"
    command = [compiler, "-shared", "-fPIC", "-O1", "-pthread", f"-I{toolkit}/include", linking, "-o", RUNTIME]
    subprocess.run([*command, *sources, "-ldl"], cwd=folder, check=True)
    for name in _OTHER_NAMES:
        (folder / name).symlink_to(RUNTIME)


def _defaults(toolkit):
    """C source with a weak definition of every function of the runtime and the driver, which cuda/*.c may override."""
    exports = subprocess.check_output(["nm", "--dynamic", "--defined-only", toolkit / "lib" / RUNTIME], text=True)
    runtime = re.findall(r" T (\w+)", exports)
    driver = re.findall(r"\bcu[A-Z]\w+", (toolkit / "include/cuda.h").read_text())
    results = {name: "refuse_launch()" if _LAUNCHES.search(name) else 0 for name in runtime}
    results |= dict.fromkeys(driver, _NOT_SUPPORTED)
    definitions = [f"__attribute__((weak)) long {name}(void) {{ return {value}; }}" for name, value in results.items()]
    return "\n".join(["int refuse_launch(void);", *definitions, ""])
