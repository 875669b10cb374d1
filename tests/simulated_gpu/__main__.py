"""Runs a command on simulated GPUs."""

import argparse
import os

from tests.simulated_gpu import H100_MEMORY_MIB, environment

parser = argparse.ArgumentParser(prog="python -m tests.simulated_gpu", description=__doc__)
parser.add_argument("--gpus", type=int, default=1, choices=range(1, 17), metavar="N", help="how many; 1 by default")
parser.add_argument("--memory-mib", type=int, default=H100_MEMORY_MIB, help="of each; an H100's by default")
parser.add_argument("--transformer-engine", action="store_true", help="let Megatron find Transformer Engine")
parser.add_argument("command")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()
variables = os.environ | environment(options.gpus, options.memory_mib, options.transformer_engine)
os.execvpe(options.command, [options.command, *options.arguments], variables)
