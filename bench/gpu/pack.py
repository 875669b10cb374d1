"""`python -m bench.gpu.pack ARCHIVE` packs the working tree, and the libraries that a bare GPU machine lacks."""

import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from bench.gpu import hopper_vllm

CHECKOUT = Path(__file__).resolve().parents[2]
MAX_BYTES = 50 * 2**20
_TOP = "gpu-bundle"
_SOURCES = ("LICENSE", "pyproject.toml", "bench", "crds", "examples", "kubectl_nrl", "operator", "tests", "trainer")
# The machine has typing-extensions, but perhaps an older one than pydantic needs.
_LIBRARIES = ("pydantic", "pydantic-core", "annotated-types", "typing-inspection", "typing-extensions", "megatron-core")
_PLATFORM = "x86_64-manylinux_2_39"


def pack(archive: Path) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch, "site")
        _install_libraries(site)
        hopper_vllm.trim(site / "vllm")
        with tarfile.open(archive, "w:xz") as tar:
            for name in _source_files():
                tar.add(CHECKOUT / name, f"{_TOP}/{name}")
            tar.add(site, f"{_TOP}/site")
            tar.add(Path(__file__).with_name("run"), f"{_TOP}/run")
    size = archive.stat().st_size
    if size > MAX_BYTES:
        archive.unlink()
        sys.exit(f"error: the bundle takes {size / 2**20:.0f} MiB, over its 50; have git ignore large untracked files")
    print(f"Wrote {archive} ({size / 2**20:.1f} MiB)")


def _source_files() -> list[str]:
    """The files to pack. Untracked ones count too, unless git ignores them."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *_SOURCES]
    names = subprocess.run(command, cwd=CHECKOUT, check=True, stdout=subprocess.PIPE, text=True).stdout.split("\0")
    return sorted(name for name in set(names) if (CHECKOUT / name).is_file())


def _install_libraries(site: Path) -> None:
    """Installs the wheels for the GPU machine's Python and processor, whatever this machine has."""
    versions = dict(re.findall(r"^([\w-]+)==(\S+)", (CHECKOUT / "requirements/trainer.txt").read_text(), re.MULTILINE))
    command = [str(Path(sys.executable).with_name("uv")), "pip", "install", "--quiet", f"--target={site}"]
    command += ["--no-deps", "--only-binary=:all:", "--python-version=3.12", f"--python-platform={_PLATFORM}"]
    command += ["--link-mode=copy"]  # Trimming vLLM must not change uv's cache.
    pins = [f"{name}=={versions[name]}" for name in (*_LIBRARIES, *hopper_vllm.LIBRARIES)]
    subprocess.run([*command, *pins], check=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m bench.gpu.pack ARCHIVE")
    pack(Path(sys.argv[1]))
