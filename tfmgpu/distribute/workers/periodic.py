"""Periodic averaging over several hosts."""

import functools
from collections.abc import Sequence
from typing import Any

import keras

from tfmgpu.distribute import batches, frequency, periodic
from tfmgpu.distribute.averaging import Averaging
from tfmgpu.distribute.step import Logs
from tfmgpu.distribute.tracing import Shards
from tfmgpu.distribute.workers import steps, timing
from tfmgpu.distribute.workers.averaging import ClusterAveraging
from tfmgpu.distribute.workers.mirrored import MultiWorkerMirroredStrategy, fingerprint
from tfmgpu.log import log

_SLOW_SECONDS = 0.25  # Steps are timed without an exchange of gradients that takes this long.


class PeriodicStep(steps.TrainStep, periodic.PeriodicStep):
    """A step that leaves the host only to average, and finds its frequency without waste."""

    def execute(self, shards: Shards, *options: Any) -> Logs:
        if options and not any(map(batches.count_rows, shards.values())):
            self._separate_metrics()
            return self._all_metrics()  # A worker without rows sits a local step out.
        return super().execute(shards, *options)

    def _timed_step(self, shards: Shards, averaging: Averaging) -> Logs:
        """Take a step, and settle the frequency once enough have been timed."""
        assert averaging.batches is not None
        exchange, whole = self._link_seconds
        warm = averaging.batches // self._accumulation >= self.strategy.warmup_steps
        local = averaging.in_round or (warm and exchange > _SLOW_SECONDS)
        logs, seconds = frequency.timed(
            lambda: self._local_step(shards, averaging) if local else self.execute(shards)
        )
        self._step_seconds.append(seconds + exchange * local)
        between_updates = (averaging.batches + 1) % self._accumulation
        if len(self._step_seconds) < frequency.TIMED_RUNS or between_updates:
            return logs
        step = max(self.strategy.team.gather(min(self._step_seconds), "choose a frequency"))
        chosen = self.strategy._choose_frequency(step, exchange, whole / self._accumulation)
        chosen = max(chosen, 2) if local else chosen  # The workers have parted already.
        self.strategy._settle(averaging, chosen)
        if self.strategy.team.is_chief:
            log.info(frequency.announcement(chosen, step, exchange, whole))
        return logs

    @functools.cached_property
    def _link_seconds(self) -> tuple[float, float]:
        """The times for an exchange of gradients and for an averaging, from small transfers."""
        weights, others = self.strategy._averaging(self.model).traffic()
        gradients = timing.count_bytes(weights, self.strategy.gradient_dtype)
        whole = gradients + timing.count_bytes(others, None)
        seconds_for = timing.measure(self.strategy.team, self.strategy._link, whole)
        return seconds_for(gradients), seconds_for(whole)


class MultiWorkerPeriodicAveragingStrategy(
    MultiWorkerMirroredStrategy, periodic.PeriodicAveragingStrategy
):
    """`PeriodicAveragingStrategy` over the workers of a cluster: for slow links between hosts.

    The devices of a worker stay synchronous, and workers average now and then. Between two
    averagings all workers must read the weights together, as they then exchange them.

    Args:
        devices: This worker's devices.
        communication: As for `MultiWorkerMirroredStrategy`.
        group_size: So many of a worker's devices stay synchronous. By default all.

    The other options are those of `PeriodicAveragingStrategy`.
    """

    _cluster_steps = MultiWorkerMirroredStrategy._cluster_steps | {"train": PeriodicStep}

    def __init__(
        self,
        devices: int | Sequence[str] | None = None,
        *,
        averaging_frequency: int | str = "auto",
        warmup_steps: int = 0,
        average_optimizer_state: bool = True,
        outer_learning_rate: float = 1.0,
        outer_momentum: float = 0.0,
        report_score_after_averaging: bool = False,
        group_size: int | None = None,
        communication: str = "auto",
        jit_compile: bool | str = "auto",
        gradient_dtype: str | None = None,
        prefetch_buffer: int = 2,
    ) -> None:
        names = self._join(devices, communication)
        common: dict[str, Any] = {
            "averaging_frequency": averaging_frequency,
            "warmup_steps": warmup_steps,
            "average_optimizer_state": average_optimizer_state,
            "outer_learning_rate": outer_learning_rate,
            "outer_momentum": outer_momentum,
            "group_size": len(names) if group_size is None else group_size,
            "jit_compile": jit_compile,
            "gradient_dtype": gradient_dtype,
        }
        periodic.PeriodicAveragingStrategy.__init__(
            self,
            names,
            report_score_after_averaging=report_score_after_averaging and self.team.is_chief,
            prefetch_buffer=prefetch_buffer,
            **common,
        )
        self.team.agree({name: str(getattr(self, name)) for name in common})
        if self.team.size > 1:
            self._averaging_class = ClusterAveraging

    def _equalize(self, model: keras.Model, only_if_grown: bool = False) -> None:
        if self.team.size > 1 and not only_if_grown and model.compiled:
            state = self._averaging(model).state(with_replicas=False)
            what = "the outer momentum and the frequency (load a saved model on all workers)"
            self.team.agree({what: fingerprint(list(state.values()))})
        super()._equalize(model, only_if_grown)

    def _on_epoch_end(self, model: keras.Model) -> None:
        self._attend_readers(model, "epoch")
        super()._on_epoch_end(model)

    def _after_saving(self, model: keras.Model) -> None:
        self._attend_readers(model, "save")

    def _attend_readers(self, model: keras.Model, occasion: str) -> None:
        averaging = self._averaging(model)
        if isinstance(averaging, ClusterAveraging):
            averaging.attend_readers(occasion)
