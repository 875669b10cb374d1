"""The agent's command line. The files of this folder may be copied to any folder, such as a ConfigMap's:

    python3 -I -S -B FOLDER/__main__.py --port 7070 --memory BYTES --disk BYTES --processes N --output BYTES

With NRL_SANDBOX_KEY in its environment, it grants a lease only to a client that has that key.
`SandboxPoolSpec.agent_arguments()` gives the limits' flags, and its other methods the sizes that the pod needs.

The agent refuses to start unless it is process 1 of its own PID namespace, has no capabilities, and finds empty
volumes at /sandbox and /tmp. Its pod should also have:

- a read-only root, since otherwise the agent cannot reset the sandbox, and exits after one lease;
- `restartPolicy: Never`, since the agent exits when it cannot be sure that the sandbox is clean;
- a `tcpSocket` startup or readiness probe on the port, which takes no lease and passes during one;
- `hostname: sandbox` and `enableServiceLinks: false`, so that all sandboxes look the same;
- a `terminationGracePeriodSeconds` of 0 or 1. The agent ignores SIGTERM, as any program could send that.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import types


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Runs commands in this sandbox, for one client at a time.")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--port", type=int, help="the TCP port to listen on; 0 takes a free one and prints it")
    source.add_argument("--from-stdin", action="store_true", help="take connections from the Unix socket on stdin")
    parser.add_argument("--host", help="the IPv4 address to listen on; defaults to all addresses")
    parser.add_argument("--shared-network", action="store_true", help="the network namespace is not the sandbox's own")
    parser.add_argument("--memory", type=int, required=True, help="bytes of memory for all programs together")
    parser.add_argument("--disk", type=int, required=True, help="bytes for all files together")
    parser.add_argument("--processes", type=int, required=True, help="processes and threads at a time")
    parser.add_argument("--output", type=int, required=True, help="bytes that are kept of each output of a command")
    parser.add_argument("--folder", action="append", default=[], help="one more empty volume to write to, and to wipe")
    return parser.parse_args()


def main() -> None:
    arguments = _parse_arguments()
    sys.modules["ssl"] = None  # type: ignore[assignment]  # asyncio would load it, for 4 MB in each sandbox.
    # The folder may have any name, so it is given one here.
    package = types.ModuleType("nrl_sandbox")
    package.__path__ = [os.path.dirname(__file__)]  # noqa: PTH120
    sys.modules[package.__name__] = package
    importlib.import_module("nrl_sandbox.server").main(arguments)


if __name__ == "__main__":
    main()
