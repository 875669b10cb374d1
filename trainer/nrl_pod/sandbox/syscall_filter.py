"""A seccomp filter for the agent and all that it starts. It adds to the container runtime's filter.

Programs have the agent's user, so the kernel would let them lower its limits or its priority until it fails. The
filter refuses that, and the calls that take or leave something which the agent can neither count nor remove.
"""

from __future__ import annotations

import ctypes
import errno
import os
import struct
import sys

# The audit number of each architecture, and its column in the tables of system calls.
_ARCHITECTURES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}

# These fail as on a kernel without them, which programs are prepared for.
_ABSENT = {
    "add_key": (248, 217),  # A user's keyring is shared by all pods of the node.
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "io_uring_setup": (425, 425),  # Its operations pass no filter.
    "clone3": (435, 435),  # A filter cannot read its flags. The C library falls back on clone.
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}
# The first argument of these is a process.
_ON_A_PROCESS = {
    "kill": (62, 129),
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "pidfd_open": (434, 434),
    "prlimit64": (302, 261),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "sched_setaffinity": (203, 122),
    "sched_setattr": (314, 274),
}
_SETPRIORITY = (141, 140)
_IOPRIO_SET = (251, 30)
_CLONE = (56, 220)
_UNSHARE = (272, 97)
_FALLOCATE = (285, 47)
_SHMGET = (29, 194)

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_X32_CALLS = 0x40000000
_CLONE_NEWUSER = 0x10000000
_PRIO_USER, _IOPRIO_WHO_USER = 2, 3
_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2
_AGENT = 1
_INSTRUCTION = struct.Struct("HBBI")


def install(libc: ctypes.CDLL, *, allows_shared_memory: bool) -> bool:
    """Installs the filter, and returns whether this machine has let it."""
    machine = os.uname().machine
    if machine not in _ARCHITECTURES or sys.maxsize < 2**32:
        return False
    program = _program(*_ARCHITECTURES[machine], allows_shared_memory)
    instructions = ctypes.create_string_buffer(program)
    description = struct.pack("HP", len(program) // _INSTRUCTION.size, ctypes.addressof(instructions))
    return bool(libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_MODE_FILTER), description) == 0)


def _program(architecture: int, column: int, allows_shared_memory: bool) -> bytes:
    absent = _instruction(_RETURN, _FAIL | errno.ENOSYS)
    parts = [
        # The calls of the 32-bit interfaces have other numbers, so none is allowed.
        _instruction(_LOAD, _ARCHITECTURE_OFFSET) + _instruction(_IF_EQUAL, architecture, skip_if_true=1) + absent,
        _instruction(_LOAD, _NUMBER_OFFSET) + _instruction(_IF_AT_LEAST, _X32_CALLS, skip_if_false=1) + absent,
        *(_refuse(numbers[column], errno.ENOSYS) for numbers in _ABSENT.values()),
        *(_refuse_if(numbers[column], 0, _IF_EQUAL, _AGENT) for numbers in _ON_A_PROCESS.values()),
        _refuse_if(_SETPRIORITY[column], 0, _IF_EQUAL, _PRIO_USER),
        _refuse_if(_SETPRIORITY[column], 1, _IF_EQUAL, _AGENT),
        _refuse_if(_IOPRIO_SET[column], 0, _IF_EQUAL, _IOPRIO_WHO_USER),
        _refuse_if(_IOPRIO_SET[column], 1, _IF_EQUAL, _AGENT),
        _refuse_if(_CLONE[column], 0, _IF_ANY_BIT, _CLONE_NEWUSER),
        _refuse_if(_UNSHARE[column], 0, _IF_ANY_BIT, _CLONE_NEWUSER),
        # It could fill a disk between two measurements. The C library then writes the blocks.
        _refuse(_FALLOCATE[column], errno.EOPNOTSUPP),
    ]
    if not allows_shared_memory:
        parts.append(_refuse(_SHMGET[column], errno.ENOSYS))
    return b"".join(parts) + _instruction(_RETURN, _ALLOW)


def _refuse(number: int, error: int) -> bytes:
    return (
        _instruction(_LOAD, _NUMBER_OFFSET)
        + _instruction(_IF_EQUAL, number, skip_if_false=1)
        + _instruction(_RETURN, _FAIL | error)
    )


def _refuse_if(number: int, argument: int, test: int, value: int) -> bytes:
    """Returns the instructions that refuse a call if the low 32 bits of one of its arguments pass a test."""
    return (
        _instruction(_LOAD, _NUMBER_OFFSET)
        + _instruction(_IF_EQUAL, number, skip_if_false=3)
        + _instruction(_LOAD, _ARGUMENTS_OFFSET + 8 * argument)
        + _instruction(test, value, skip_if_false=1)
        + _instruction(_RETURN, _FAIL | errno.EPERM)
    )


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return _INSTRUCTION.pack(code, skip_if_true, skip_if_false, value)
