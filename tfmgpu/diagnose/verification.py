"""Does this model train on several devices as it does on one?"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfmgpu.diagnose import causes, trial
from tfmgpu.diagnose.trial import Trial
from tfmgpu.distribute import MirroredStrategy, PeriodicAveragingStrategy, Strategy, batches
from tfmgpu.distribute.batches import Batch
from tfmgpu.distribute.compat import keras_internals
from tfmgpu.errors import Error, require_int

TOLERANCE = 1e-5
_NOISE_MARGIN = 10
_HELD_OUT_BATCHES = 4


@dataclasses.dataclass(frozen=True)
class Verification:
    """What `verify` found. Printing it gives the report.

    Attributes:
        ok: Whether the results agree. Above averaging frequency 1, where they are not meant
            to, whether training stayed finite.
        max_difference: The largest difference between two corresponding weights.
        devices: How many devices were compared with one.
        steps: How many steps were taken.
        causes: What makes the results differ, each with its remedy.
        losses: Above frequency 1, the `train` and `held_out` loss after the last step, each
            for `one_device` and for the `strategy`.
    """

    ok: bool
    max_difference: float
    devices: int
    steps: int
    causes: tuple[str, ...] = ()
    losses: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        """Return the fields, ready for JSON, with None for a number that is not finite."""
        fields = dataclasses.asdict(self) | {"causes": list(self.causes)}
        return keras.tree.map_structure(
            lambda value: None if isinstance(value, float) and not math.isfinite(value) else value,
            fields,
        )

    def __str__(self) -> str:
        verdict = "DIFFERENT" if not self.ok else "As expected" if self.losses else "OK"
        lines = [
            f"{verdict}: after {self.steps} steps on {self.devices} device(s) and on one, "
            f"the weights differ by at most {self.max_difference:.2g}."
        ]
        lines += [f"- {cause}" for cause in self.causes]
        for split, title in (("train", "Training"), ("held_out", "Held-out")):
            if split in self.losses:
                lines.append(
                    f"{title} loss: {self.losses[split]['strategy']:.5g}, "
                    f"against {self.losses[split]['one_device']:.5g} on one device."
                )
        if self.devices == 1:
            lines.append(
                "The strategy has one device, so no batch was split. For a real check, call "
                "tfmgpu.configure_devices(cpu_devices=2) first, or pass --cpu_devices=2."
            )
        return "\n".join(lines)


@trial.full_precision()
def verify(
    build_model: Callable[[], keras.Model],
    x: Any,
    y: Any = None,
    *,
    batch_size: int | None = None,
    steps: int = 10,
    strategy: Strategy | None = None,
) -> Verification:
    """Train a model with stock Keras on one device and under a strategy, and compare.

    Both start from the same weights and see the same batches, in float32 with random
    layers off.

    Args:
        build_model: Returns a new compiled model at each call.
        x: Whatever `fit` takes, an endless dataset included. It is repeated as needed.
        y: The targets, if `x` is arrays.
        batch_size: The global batch size for arrays; 32 by default.
        steps: How many batches to train on.
        strategy: By default a `MirroredStrategy` on all devices.
    """
    require_int("steps", steps)
    if batch_size is not None:
        require_int("batch_size", batch_size)
    if isinstance(build_model, keras.Model) or not callable(build_model):
        raise Error("build_model must be a function that returns a new compiled model.")
    if tf.distribute.has_strategy():
        raise Error("verify opens the scope itself. Call it outside, and pass strategy=.")
    strategy = strategy or MirroredStrategy()
    if not isinstance(strategy, Strategy):
        raise Error(f"strategy must be one of tfmgpu's, got {strategy!r}.")
    may_diverge = (
        isinstance(strategy, PeriodicAveragingStrategy) and strategy.averaging_frequency != 1
    )
    distinct, held_out = _draw_batches(x, y, batch_size, steps, hold_out=may_diverge)
    data = list(itertools.islice(itertools.cycle(distinct), steps))

    reference = trial.prepare(build_model, data[0], None)
    start = reference.get_weights()

    def run(batches: list[Batch], strategy: Strategy | None = None) -> Trial:
        model = trial.prepare(build_model, batches[0], strategy)
        if model is reference:
            raise Error("build_model() must return a new model every time it is called.")
        return trial.train(model, start, batches)

    alone, spread = trial.train(reference, start, data), run(data, strategy)
    differences = _differences(alone, spread)
    result = Verification(True, float(differences.max(initial=0)), len(strategy.devices), steps)
    frequency = getattr(strategy, "averaging_frequency", 1)
    if frequency not in (1, "auto") and steps > strategy.warmup_steps:
        return _with_losses(result, frequency, alone, spread, distinct, held_out)
    if not all(np.isfinite(weight).all() for weight in alone.weights):
        cause = "Training is not finite on one device either. Check the data and the learning rate."
        return dataclasses.replace(result, ok=False, causes=(cause,))

    allowed = TOLERANCE * np.array([np.abs(weight).max(initial=1) for weight in alone.weights])
    same_logs = not causes.differing_logs(alone.logs[0], spread.logs[0])
    if same_logs and (differences <= allowed).all():
        return result
    found = causes.find_causes(alone, spread, strategy, data[0])
    if same_logs:
        # Adam and its kin magnify the rounding in a gradient that is all but zero. The same
        # rows in another order show how far one device then differs from itself.
        noise = _differences(alone, run([_reordered(batch) for batch in data]))
        if (differences <= allowed + _NOISE_MARGIN * noise).all():
            note = (
                "That is rounding, magnified by the optimizer: one device differs from itself "
                f"by {noise.max():.2g} when the rows of each batch come in another order."
            )
            return dataclasses.replace(result, causes=(note,))
    if not found:
        worst = reference.weights[int(np.argmax(np.nan_to_num(differences, nan=np.inf)))]
        found = [
            f"The weight {worst.path!r} differs most. Check whether its layer keeps statistics "
            "of the batch, or assigns to it: each device does so from its own rows."
        ]
    return dataclasses.replace(result, ok=False, causes=tuple(found))


def _draw_batches(
    x: Any, y: Any, batch_size: int | None, steps: int, hold_out: bool
) -> tuple[list[Batch], list[Batch]]:
    """Return up to `steps` batches to train on, as (x, y, weights), and some held-out ones."""
    try:
        dataset = keras_internals.as_dataset(x, y, batch_size)
    except ValueError as error:
        raise Error(f"verify cannot use this data: {error}") from error
    drawn = [
        keras.utils.unpack_x_y_sample_weight(batches.as_tensors(batch))
        for batch in dataset.take(steps + _HELD_OUT_BATCHES if hold_out else steps)
    ]
    if not drawn:
        raise Error("verify needs at least one batch, and the data is empty.")
    if not hold_out:
        return drawn, []
    if len(drawn) == 1 and batches.count_rows(drawn[0]) > 1:
        drawn = [batches.shard(drawn[0], half, 2) for half in range(2)]
    cut = max(1, min(steps, len(drawn) - 1))
    return drawn[:cut], drawn[cut:]


def _differences(one: Trial, other: Trial) -> np.ndarray:
    pairs = zip(one.weights, other.weights, strict=True)
    return np.array([np.abs(np.float64(a) - np.float64(b)).max(initial=0) for a, b in pairs])


def _reordered(batch: Batch) -> Batch:
    runs = min(batches.count_rows(batch), 5)
    return batches.join([batches.shard(batch, index, runs) for index in reversed(range(runs))])


def _with_losses(
    result: Verification, frequency: int, alone: Trial, spread: Trial, *data: list[Batch]
) -> Verification:
    losses = {
        split: {"one_device": alone.mean_loss(part), "strategy": spread.mean_loss(part)}
        for split, part in zip(("train", "held_out"), data, strict=True)
        if part
    }
    cause = (
        f"With averaging_frequency={frequency} the devices train apart between averagings, so "
        "compare the losses. A lower frequency comes closer, and 1 gives one device's weights."
    )
    finite = math.isfinite(result.max_difference)
    return dataclasses.replace(result, ok=finite, causes=(cause,), losses=losses)
