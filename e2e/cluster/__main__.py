"""Implements `python -m e2e.cluster up|down|demo|images`, which the Makefile calls."""

import argparse
import subprocess
import sys

from e2e.cluster import lifecycle
from e2e.cluster.demo import demo, shell_setup
from e2e.cluster.shell import ClusterUnavailable, CommandFailed
from e2e.cluster.trainer_image import build_and_train


def _up() -> None:
    lifecycle.up()
    print(f"The cluster is up. To use it:\n\n  {shell_setup()}")


def main() -> None:
    commands = {"up": _up, "down": lifecycle.down, "demo": demo, "images": build_and_train}
    parser = argparse.ArgumentParser(prog="python -m e2e.cluster")
    parser.add_argument("command", choices=commands)
    try:
        commands[parser.parse_args().command]()
    except (ClusterUnavailable, CommandFailed, TimeoutError) as error:
        sys.exit(f"error: {error}")
    except subprocess.CalledProcessError as error:  # It has said why.
        sys.exit(error.returncode)


if __name__ == "__main__":
    main()
