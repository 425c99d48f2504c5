"""Learning rates written as a product of named factors, as in tensor2tensor."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfmgpu.errors import Error, unknown_name
from tfmgpu.hparams import HParams

_FACTORS: dict[str, Callable[[tf.Tensor, Any], Any]] = {
    "constant": lambda step, s: s.constant,
    "linear_warmup": lambda step, s: (
        tf.minimum(1.0, step / s.warmup_steps) if s.warmup_steps else 1
    ),
    "rsqrt_decay": lambda step, s: tf.maximum(step, s.decay_start) ** -0.5,
    "rsqrt_normalized_decay": lambda step, s: tf.maximum(step / s.decay_start, 1.0) ** -0.5,
    "rsqrt_hidden_size": lambda step, s: s.hidden_size**-0.5,
}


@keras.saving.register_keras_serializable("tfmgpu")
class FactorSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """The product of `factors`, such as `"constant*linear_warmup*rsqrt_decay"`, from step 0."""

    def __init__(
        self, factors: str, constant: float, warmup_steps: int = 0, hidden_size: int = 0
    ) -> None:
        self.factors = [name.strip() for name in factors.split("*")]
        self.constant = constant
        self.warmup_steps = warmup_steps
        self.hidden_size = hidden_size
        self.decay_start = float(max(warmup_steps, 1))
        for name in self.factors:
            if name not in _FACTORS:
                raise unknown_name("factor of learning_rate_schedule", name, _FACTORS)
        if "rsqrt_hidden_size" in self.factors and hidden_size < 1:
            raise Error("The factor rsqrt_hidden_size needs the hparam hidden_size. Add it.")

    @classmethod
    def from_hparams(cls, hparams: HParams, train_steps: int) -> "FactorSchedule":
        """Return the schedule that `hparams` describe, for a training of `train_steps`."""
        return cls(
            hparams.learning_rate_schedule,
            hparams.get("learning_rate_constant", hparams.get("learning_rate")),
            hparams.learning_rate_warmup_steps,
            hparams.get("hidden_size", 0),
        )

    def __call__(self, step: Any) -> tf.Tensor:
        step = keras.ops.cast(step, "float32")
        rate = tf.constant(1.0)
        for name in self.factors:
            rate *= _FACTORS[name](step, self)
        return rate

    def get_config(self) -> dict[str, Any]:
        return {
            "factors": "*".join(self.factors),
            "constant": self.constant,
            "warmup_steps": self.warmup_steps,
            "hidden_size": self.hidden_size,
        }
