"""Starts an agent in bubblewrap, and decides what of this machine it sees."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import nrl_pod.sandbox
from nrl_api.schema import quantity
from nrl_api.spec.sandbox import HOSTNAME, WORKING_FOLDER, SandboxPoolSpec

_AGENT_FOLDER = "/opt/nrl/agent"
_PYTHON_LINKS = "/opt/nrl/bin"
_OWN_PYTHON = "/opt/nrl/python"
_USER = 1000
_NOBODY = 65534
# Not all of /usr, since containers keep projects in /usr/src, and some programs keep settings in /usr/local/etc.
_SYSTEM_PATHS = (
    *(f"{prefix}/{name}" for prefix in ("", "/usr", "/usr/local") for name in ("bin", "sbin", "lib", "lib64")),
    *(f"{prefix}/{name}" for prefix in ("/usr", "/usr/local") for name in ("libexec", "include", "share")),
    "/etc/alternatives",
    "/etc/ld.so.cache",
)
_NETWORK_PATHS = ("/etc/resolv.conf", "/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/pki/tls/certs", "/etc/pki/ca-trust")
_GENERATED_FILES = {
    "/etc/passwd": f"sandbox:x:{_USER}:{_USER}::/tmp:/bin/sh\n",
    "/etc/group": f"sandbox:x:{_USER}:\n",
    "/etc/hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n",
}
_VOLUME_HEADROOM_BYTES = 16 << 20  # So that the agent sees an excess, and names it.


def start_agent(settings: SandboxPoolSpec, arguments: Sequence[str], **streams: Any) -> "subprocess.Popen[bytes]":
    """Starts an agent with further `arguments`. It is killed when the calling thread ends."""
    network = ["--shared-network"] if settings.allow_egress else []
    agent = ["python3", "-I", "-S", "-B", f"{_AGENT_FOLDER}/__main__.py", *settings.agent_arguments(), *network]
    return start_confined(settings, [*agent, *arguments], **streams)


def start_confined(
    settings: SandboxPoolSpec,
    command: Sequence[str],
    *,
    read_only: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
    **streams: Any,
) -> "subprocess.Popen[bytes]":
    """Starts a command as process 1 of a new sandbox, which also sees the `read_only` folders and the `variables`."""
    program = shutil.which("bwrap") or "bwrap"
    options = ["--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
    options += [] if settings.allow_egress else ["--unshare-net"]
    options += ["--as-pid-1", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    options += ["--uid", str(_USER), "--gid", str(_USER), "--hostname", HOSTNAME]
    options += _system_mounts(settings.allow_egress)
    options += _python_mounts()
    options += ["--proc", "/proc", "--dev", "/dev"]
    size = ["--size", str(quantity.in_bytes(settings.disk) + _VOLUME_HEADROOM_BYTES)] if _has_sizes(program) else []
    for folder in (WORKING_FOLDER, "/tmp", "/dev/shm", *settings.extra_folders):
        options += [*size, "--tmpfs", folder]
    for folder in read_only:
        options += ["--ro-bind", folder, folder]

    # Root's files would be the sandbox's own, so root starts it as nobody.
    user: dict[str, Any] = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
    with contextlib.ExitStack() as open_files:
        descriptors = []
        # Files are passed as descriptors, since nobody may be unable to reach this package's folder.
        for path, text in _files().items():
            descriptors.append(open_files.enter_context(tempfile.TemporaryFile()).fileno())
            os.pwrite(descriptors[-1], text.encode(), 0)
            options += ["--file", str(descriptors[-1]), path]
        options += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", WORKING_FOLDER]
        return subprocess.Popen(
            [program, *options, "--", *command],
            env={"PATH": f"{_PYTHON_LINKS}:/usr/local/bin:/usr/bin:/bin", **(variables or {})},
            cwd="/",
            pass_fds=descriptors,
            start_new_session=True,  # Ctrl-C is for the run, which may still need its sandboxes to stop.
            **user,
            **streams,
        )


def _system_mounts(allows_egress: bool) -> list[str]:
    java_settings = sorted(map(str, Path("/etc").glob("java-*-openjdk")))  # Debian's Java does not start without.
    options = []
    for path in (*_SYSTEM_PATHS, *java_settings):
        if Path(path).is_symlink():
            options += ["--symlink", str(Path(path).readlink()), path]
        else:
            options += ["--ro-bind-try", path, path]
    for path in _NETWORK_PATHS if allows_egress else ():
        options += ["--ro-bind-try", path, path]
    return options


def _python_mounts() -> list[str]:
    """Returns the options that give the sandbox the system's Python, or else ours without its virtual environment."""
    options = []
    python = _system_python()
    if not python:
        for name in ("bin", "lib", "lib64"):
            options += ["--ro-bind-try", f"{sys.base_prefix}/{name}", f"{_OWN_PYTHON}/{name}"]
        python = f"{_OWN_PYTHON}/bin/python{sys.version_info.major}.{sys.version_info.minor}"
    for name in ("python3", "python"):
        options += ["--symlink", python, f"{_PYTHON_LINKS}/{name}"]
    return options


@functools.cache
def _system_python() -> str | None:
    check = "import asyncio, ctypes, sys; sys.exit(sys.version_info < (3, 8))"
    for folder in ("/usr/local/bin", "/usr/bin"):
        python = Path(folder, "python3").resolve()
        is_visible = python.is_file() and str(python.parent) in _SYSTEM_PATHS
        if is_visible and not subprocess.run([python, "-I", "-S", "-c", check], capture_output=True).returncode:
            return str(python)
    return None


@functools.cache
def _has_sizes(program: str) -> bool:
    """Whether bubblewrap can limit the size of a tmpfs, which that of Ubuntu 22.04 cannot."""
    return b"--size" in subprocess.run([program, "--help"], capture_output=True).stdout


@functools.cache
def _files() -> dict[str, str]:
    sources = sorted(Path(nrl_pod.sandbox.__file__).parent.glob("*.py"))
    return _GENERATED_FILES | {f"{_AGENT_FOLDER}/{source.name}": source.read_text("utf-8") for source in sources}
