"""Watching a few early steps of a training: for a bottleneck, and for the profiler."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfmgpu.distribute import join_cluster
from tfmgpu.log import log
from tfmgpu.training.bottleneck import REMEDIES, StepTime

# Counted from this process's first step. The earlier ones compile, and drain the buffers.
_PROFILED = range(5, 10)
_TIMED = range(20, 50)
_HANDOVER_SECONDS = 0.003  # Fetching a batch that is ready can take this long.


class Watch:
    """Stands in for the iterator of batches, and times the wait for each."""

    def __init__(
        self, batches: Iterator[Any], model: keras.Model, profile_dir: Path | None
    ) -> None:
        self._batches, self._model, self._profile_dir = batches, model, profile_dir
        self._steps, self._wait = 0, 0.0
        self._timings: list[tuple[float, float]] = []
        self._is_profiling = False

    def __iter__(self) -> "Watch":
        return self

    def __next__(self) -> Any:
        start = time.monotonic()
        batch = next(self._batches)
        self._wait = time.monotonic() - start
        return batch

    def step(self) -> dict[str, Any]:
        """Take one training step, and return its logs."""
        if self._profile_dir and self._steps == _PROFILED.start:
            tf.profiler.experimental.start(str(self._profile_dir))
            self._is_profiling = True
        start = time.monotonic()
        with tf.profiler.experimental.Trace("train", step_num=self._steps, _r=1):
            logs = self._model.train_function(self)
            float(logs["loss"])  # Waits for the devices.
        if self._steps in _TIMED:
            self._timings.append((time.monotonic() - start, self._wait))
        self._steps += 1
        if self._steps == _PROFILED.stop:
            self._end_profile()
        if self._steps == _TIMED.stop:
            self._judge()
        return logs

    def close(self) -> None:
        if self._profile_dir and self._steps <= _PROFILED.start:
            log.warning(f"--profile recorded nothing: it needs over {_PROFILED.start} steps.")
        self._end_profile()

    def _end_profile(self) -> None:
        if self._profile_dir and self._is_profiling:
            self._is_profiling = False
            tf.profiler.experimental.stop()
            log.info(f"Recorded a profile for TensorBoard in {self._profile_dir.resolve()}.")

    def _judge(self) -> None:
        """Say once if the steps wait for input or for the link."""
        strategy = self._model.distribute_strategy
        own = np.median(self._timings, axis=0).tolist()
        step, wait = np.max(join_cluster().gather(own), axis=0).tolist()
        wait, exchange = max(wait - _HANDOVER_SECONDS, 0.0), 0.0
        if strategy.num_replicas_in_sync > 1 and not hasattr(strategy, "averaging_frequency"):
            measured = strategy.time_all_reduce(self._model, strategy.gradient_dtype)
            exchange = min(measured, step - wait)
        parts = StepTime(step - wait - exchange, communication=exchange, input=wait)
        if parts.bottleneck != "compute":
            log.warning(
                f"Training is bound by {parts.bottleneck}: {parts.verdict()} "
                f"{REMEDIES[parts.bottleneck][0]} `tfmgpu doctor` says more."
            )
