"""Runs a command on simulated GPUs: python -m tests.gpu.simulator --gpus=8 -- tfmgpu devices."""

import argparse
import os
import sys

from tests.gpu import simulator

parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
parser.add_argument("--gpus", type=int, help="how many; 2 by default")
parser.add_argument("--capability", type=int, help="75 for 7.5; 80 by default")
parser.add_argument("--cudnn", type=int, help="91002 for 9.10.2, which is the default")
parser.add_argument("--fault", choices=simulator.FAULTS)
parser.add_argument("command", nargs="+")
settings = vars(parser.parse_args())
command = settings.pop("command")
if reason := simulator.why_unavailable():
    sys.exit(f"GPUs cannot be simulated here: {reason}.")
os.execvpe(command[0], command, os.environ | simulator.variables(**settings))
