"""Data parallelism for slow links: replicas train alone and are averaged now and then."""

import functools
import numbers
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from tfmgpu.distribute import batches, frequency, keras_internals
from tfmgpu.distribute.averaging import Averaging, averaged
from tfmgpu.distribute.mirrored import Copies, MirroredStrategy
from tfmgpu.distribute.step import Logs, TrainStep
from tfmgpu.distribute.tracing import Shards
from tfmgpu.errors import Error, require_int
from tfmgpu.log import log

_ATTRIBUTE = "_periodic_averaging"  # Also the name of its part of a saved model: never change it.


class PeriodicStep(TrainStep):
    """A step that is synchronous at first or at frequency 1, and otherwise local to each group."""

    def __init__(self, model: keras.Model, strategy: "PeriodicAveragingStrategy") -> None:
        super().__init__(model, strategy)
        size = strategy.group_size
        self._groups = [self.replicas[i : i + size] for i in range(0, len(self.replicas), size)]
        if self.is_custom and 1 < size < len(self.replicas):
            raise Error("A custom train_step cannot run in groups of devices. Use group_size=1.")
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        self._accumulation = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        self._step_seconds: list[float] = []

    def on_shards(self, shards: Shards) -> Logs:
        averaging = self.strategy._averaging(self.model)
        if averaging.batches is None:
            averaging.batches = (
                int(np.asarray(self.model.optimizer.iterations)) * self._accumulation
            )
        steps = averaging.batches // self._accumulation
        if averaging.frequency is None:
            logs = self._timed_step(shards, averaging)
        elif averaging.frequency == 1 or steps < self.strategy.warmup_steps:
            logs = self.execute(shards)
        else:
            logs = self._local_step(shards, averaging)
        averaging.batches += 1
        return logs

    def run(self, shards: Shards, local: bool = False) -> Logs:
        if not local:
            return super().run(shards)
        logs = []
        for group in self._groups:
            own = {replica: shards[replica] for replica in group if replica in shards}
            if own and self.is_custom:
                logs.append(self.run_as_written(own))
            elif own:
                outcomes, _, extra_logs = self.train(own, group)
                logs.append(next(iter(outcomes.values())).logs | extra_logs)
        return logs[0]  # The first device's own figures, as nothing may cross devices.

    def _local_step(self, shards: Shards, averaging: Averaging) -> Logs:
        if self.is_custom and self.strategy.group_size == 1:
            shards = {r: s for r, s in shards.items() if batches.count_rows(s)} or shards
        averaging.before_local_step()
        logs = self.execute({r: self._on_device(s, r) for r, s in shards.items()}, True)
        assert averaging.batches is not None
        steps, pending = divmod(averaging.batches + 1, self._accumulation)
        averaging.position += not pending
        if averaging.frequency and averaging.position >= averaging.frequency:
            averaging.average()
            self.strategy.combine_metrics(self.model)
            if not self.is_custom:
                logs = logs | {k: v for k, v in self._all_metrics().items() if k in logs}
            if self.strategy.report_score_after_averaging:
                scores = ", ".join(f"{k} {np.mean(value):.4g}" for k, value in logs.items())
                log.info(f"Score after averaging at step {steps}: {scores}")
        return logs

    @functools.cached_property
    def _all_metrics(self) -> Callable[[], Logs]:
        with self.strategy.scope():
            return tf.function(
                self.model.get_metrics_result, autograph=False
            ).get_concrete_function()

    def _on_device(self, shard: batches.Batch, replica: int) -> batches.Batch:
        with tf.device(self.strategy.devices[replica]):
            return tf.nest.map_structure(lambda t: t if t is None else tf.identity(t), shard)

    def _timed_step(self, shards: Shards, averaging: Averaging) -> Logs:
        """Take a synchronous step, and settle the frequency once enough have been timed."""
        logs, seconds = frequency.timed(lambda: self.execute(shards))
        self._step_seconds.append(seconds)
        assert averaging.batches is not None
        between_updates = (averaging.batches + 1) % self._accumulation
        if len(self._step_seconds) < frequency.TIMED_RUNS or between_updates:
            return logs
        step, exchange, whole = min(self._step_seconds), 0.0, 0.0
        if len(self._groups) > 1:
            weights, others = averaging.traffic()
            exchange = frequency.time_exchange(self.strategy._exchange, weights, compress=True)
            whole = exchange + frequency.time_exchange(
                self.strategy._exchange, others, compress=False
            )
        chosen = self.strategy._choose_frequency(step, exchange, whole / self._accumulation)
        self.strategy._settle(averaging, chosen)
        log.info(frequency.announcement(chosen, step, exchange, whole))
        return logs


class PeriodicAveragingStrategy(MirroredStrategy):
    """Lets each device take several optimizer steps alone, then averages the weights.

    Whatever reads the model sees the average, and reading does not change the training.

    Args:
        devices: As for `MirroredStrategy`, whose other options apply too.
        averaging_frequency: Optimizer steps between averagings; 1 gives one device's result.
            "auto" takes the smallest that keeps communication under 10% of the time, and
            the attribute then holds the latest choice.
        warmup_steps: So many first steps are synchronous.
        average_optimizer_state: Whether the optimizer's slots are averaged too.
        outer_learning_rate: Multiplies the averaged change of the weights.
        outer_momentum: Nesterov momentum on that change. With a rate of 0.7, 0.9 gives DiLoCo.
        report_score_after_averaging: Log the metrics over all devices at each averaging.
        group_size: So many consecutive devices stay synchronous, and count as one.
    """

    _averages_on_read = True
    _averaging_class = Averaging
    _cluster_class: str | None = "MultiWorkerPeriodicAveragingStrategy"
    _steps = MirroredStrategy._steps | {"train": PeriodicStep}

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
        group_size: int = 1,
        jit_compile: bool | str = "auto",
        gradient_dtype: str | None = None,
        prefetch_buffer: int = 2,
    ) -> None:
        self._is_auto = averaging_frequency == "auto"
        if not self._is_auto:
            require_int('averaging_frequency, unless "auto",', averaging_frequency)
        require_int("warmup_steps", warmup_steps, minimum=0)
        require_int("group_size", group_size)
        if not (isinstance(outer_learning_rate, numbers.Real) and 0 < outer_learning_rate < np.inf):
            raise Error(f"outer_learning_rate must be above 0, got {outer_learning_rate!r}.")
        if not (isinstance(outer_momentum, numbers.Real) and 0 <= outer_momentum < 1):
            raise Error(f"outer_momentum must be at least 0 and below 1, got {outer_momentum!r}.")
        super().__init__(
            devices,
            jit_compile=jit_compile,
            gradient_dtype=gradient_dtype,
            prefetch_buffer=prefetch_buffer,
        )
        if len(self.devices) % group_size:
            raise Error(
                f"group_size must divide the {len(self.devices)} devices, got {group_size}."
            )
        self.averaging_frequency: int | str = averaging_frequency
        self.warmup_steps = warmup_steps
        self.average_optimizer_state = average_optimizer_state
        self.outer_learning_rate = float(outer_learning_rate)
        self.outer_momentum = float(outer_momentum)
        self.report_score_after_averaging = report_score_after_averaging
        self.group_size: int = group_size

    def synchronize(self, model: keras.Model) -> None:
        """Average now, unless the replicas already agree, as the end of `fit` does."""
        self._averaging(model).finish()

    def is_between_averagings(self, model: keras.Model) -> bool:
        return self._averaging(model).in_round

    def state(self, model: keras.Model) -> dict[str, np.ndarray]:
        return self._averaging(model).state()

    def restore_state(self, model: keras.Model, state: dict[str, np.ndarray]) -> None:
        self._averaging(model).restore(state)

    def _averaging(self, model: keras.Model) -> Averaging:
        if _ATTRIBUTE not in vars(model):
            fixed = None if self._is_auto else int(self.averaging_frequency)
            vars(model)[_ATTRIBUTE] = self._averaging_class(model, self, fixed)
        return vars(model)[_ATTRIBUTE]

    def _equal_copies(self, model: keras.Model) -> Iterator[tuple[keras.Variable, Copies]]:
        for weight, copies in super()._equal_copies(model):
            stored = keras_internals.stored(weight)
            stored.show_own_values()
            size = self.group_size if stored.apart else len(copies)
            for first in range(0, len(copies), size):
                yield weight, copies[first : first + size]

    @staticmethod
    def _choose_frequency(step: float, exchange: float, averaging: float) -> int:
        """Return what "auto" makes of these times. The trainer fits it to its cadence."""
        return frequency.choose_frequency(step, exchange, averaging)

    def _settle(self, averaging: Averaging, chosen: int) -> None:
        """Keep a measured or a saved frequency, unless the user has named one."""
        if self._is_auto:
            averaging.frequency = self.averaging_frequency = chosen

    def _on_compile(self, model: keras.Model) -> None:
        """A new optimizer starts from the average, with a new outer one and the same frequency."""
        earlier = vars(model).pop(_ATTRIBUTE, None)
        averaging = self._averaging(model)
        if earlier is not None:
            earlier.abandon()
            averaging.frequency = earlier.frequency

    def _on_train_end(self, model: keras.Model) -> None:
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        # With EMA, Keras has just replaced each replica's weights by its moving average.
        self._averaging(model).finish(weights_replaced=getattr(optimizer, "use_ema", False))

    def _before_inference(self, model: keras.Model) -> None:
        # By variable, as `model` may only share its layers with the one being trained.
        for variable in averaged(model.weights):
            variable.show_mean()
