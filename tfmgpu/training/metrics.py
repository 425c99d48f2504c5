"""A run's logs: metrics.jsonl, and the same numbers as TensorBoard events."""

import contextlib
import errno
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorboard.summary import Writer

from tfmgpu import files


def read_metrics(file: Path) -> list[dict[str, Any]]:
    """Return the lines of a metrics.jsonl, without one that a crash cut short."""
    lines = []
    for text in file.read_text("utf-8", "replace").splitlines() if file.exists() else []:
        try:
            lines.append(json.loads(text))
        except ValueError:
            continue
    return lines


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """TensorBoard writes through TensorFlow, which has its own error for a full disk."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error


class MetricsLog:
    """Appends to the logs, after cutting them back to `step`."""

    @_as_os_error()
    def __init__(self, file: Path, step: int, wall_s: float) -> None:
        self._file = file
        self._events = file.with_name("tensorboard")
        self._writers: dict[str, Writer] = {}
        self._began = time.time() - wall_s
        self.lines = [line for line in read_metrics(file) if line["step"] <= step]
        with files.replacing(file) as temporary:
            temporary.write_text("".join(json.dumps(line) + "\n" for line in self.lines))
        # Event files cannot be cut, so they are written again.
        for split in ("train", "dev"):
            for stale in (self._events / split).glob("events.out.tfevents.*"):
                stale.unlink()
        for line in self.lines:
            self._add_events(line)

    @_as_os_error()
    def write(self, line: dict[str, Any]) -> None:
        self.lines.append(line)
        with self._file.open("a") as stream:
            stream.write(json.dumps(line) + "\n")
        self._add_events(line).flush()

    @_as_os_error()
    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    def _add_events(self, line: dict[str, Any]) -> Writer:
        split, step, when = line["split"], line["step"], self._began + line["wall_s"]
        if split not in self._writers:
            self._writers[split] = Writer(str(self._events / split))
        for name, value in line.items():
            if name not in ("split", "step", "wall_s") and value is not None:
                self._writers[split].add_scalar(name, value, step, wall_time=when)
        return self._writers[split]
