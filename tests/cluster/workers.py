"""Starts the workers of a test's cluster, where nothing but loopback can reach them.

TensorFlow's servers listen on all interfaces, so they get a network namespace of their own
wherever one can be made.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tfmgpu.cluster.addresses import free_ports

ROOT = Path(__file__).parents[2]
_UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c"]


class Result(NamedTuple):
    status: int
    output: str  # Standard output and error.


@functools.cache
def _can_isolate():
    with contextlib.suppress(OSError):
        return not subprocess.run([*_UNSHARE, "ip link set lo up"], capture_output=True).returncode
    return False


def isolated(command):
    """Return a command that runs `command`, as the same process, in a loopback-only network."""
    prefix = [*_UNSHARE, 'ip link set lo up && exec "$@"', "sh"] if _can_isolate() else []
    return [*prefix, *map(str, command)]


def environment(**changes):
    """Return the variables with which a worker can import the tests' helpers."""
    return os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""} | changes


def python(module, *arguments):
    """Return the command that runs a module."""
    return [sys.executable, "-m", module, *map(str, arguments)]


class Workers:
    """Runs `command` once for each of `ranks` (by default all), with its TF_CONFIG.

    Use it in a `with` block, which kills what is left. `processes` holds them by rank.
    """

    def __init__(self, command, size=2, ranks=None, **variables):
        self._stack = contextlib.ExitStack()
        enter = []
        if _can_isolate():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = subprocess.Popen(isolated(["sh", "-c", "echo; read _"]), **pipes)
            self._stack.enter_context(holder).stdout.readline()
            enter = [
                "nsenter",
                f"--target={holder.pid}",
                "--user",
                "--net",
                "--preserve-credentials",
            ]
        cluster = {"worker": [f"localhost:{port}" for port in free_ports(size)]}
        self.processes, self._logs = {}, {}
        for rank in range(size) if ranks is None else ranks:
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
            log = self._stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
            self._logs[rank] = Path(log.name)
            self.processes[rank] = process = subprocess.Popen(
                [*enter, *map(str, command)],
                env=environment(TF_CONFIG=config, **variables),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
            self._stack.enter_context(process)
            self._stack.callback(process.kill)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        """Kill the workers."""
        self._stack.close()

    def tell(self, rank, line):
        """Write a line to a worker's standard input."""
        os.write(self.processes[rank].stdin.fileno(), f"{line}\n".encode())

    def output(self, rank):
        """Return what a worker has written so far."""
        return self._logs[rank].read_text(errors="replace")

    def all_output(self):
        """Return what all workers have written so far, under headings."""
        return "\n".join(f"--- worker {rank}\n{self.output(rank)}" for rank in self.processes)

    def wait(self, rank, seconds=600):
        """Return a worker's result. The limit only keeps a hang from stopping the tests."""
        try:
            return Result(self.processes[rank].wait(seconds), self.output(rank))
        except subprocess.TimeoutExpired:
            raise AssertionError(f"Worker {rank} hangs.\n{self.all_output()}") from None


def run_workers(command, size=2, seconds=600, **variables):
    """Return each worker's result, once all have ended."""
    with Workers(command, size, **variables) as workers:
        return [workers.wait(rank, seconds) for rank in range(size)]
