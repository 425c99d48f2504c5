"""A forecaster: convolutions, an LSTM and all horizons at once, beside a linear path.

It predicts the change from the window's last row, and both paths start at zero. So an untrained
model is the naive forecast, and a series that drifts out of its training range does it no harm.
"""

import math
from typing import Any

import keras
import tensorflow as tf

from tfmgpu import registry
from tfmgpu.data import SeriesSpec
from tfmgpu.errors import Error
from tfmgpu.hparams import HParams
from tfmgpu.models import common_hparams
from tfmgpu.models.spec_model import SpecModel

_HPARAMS: common_hparams.Table = {
    "num_conv_layers": (2, "Convolutions over time; 0 for none."),
    "filters": (32, "Channels of each convolution."),
    "kernel_size": (3, "Steps that a convolution spans, plus its stride less one."),
    "lstm_steps": (16, "The convolutions stride until a window has at most so many steps."),
    "num_hidden_layers": (1, "LSTM layers; 0 for none."),
    "hidden_size": (32, "Width of each LSTM layer."),
    "dropout": (0.1, "Dropout on the input of each LSTM layer and of the output layer."),
    "output_gain": (0.0, "Scales the output layer; 0 is min(1, (10 / horizon / targets) ^ 1.5)."),
    "normalize_windows": (True, "Work relative to each window's last row and its spread."),
    "linear_skip": (True, "Add a linear map from each target's past to its future."),
}
_LEAST_VARIANCE = 1e-8


@registry.register_hparams
def cnn_lstm() -> HParams:
    """2 convolutions and an LSTM of width 32, beside a linear path."""
    return common_hparams.declare(common_hparams.basic_series(), _HPARAMS).parse(
        "learning_rate_schedule=constant*linear_warmup*rsqrt_normalized_decay,"
        "learning_rate_constant=0.003,learning_rate_warmup_steps=100"
    )


@registry.register_model
@keras.saving.register_keras_serializable("tfmgpu")
class CnnLstm(SpecModel):
    """Convolutions and an LSTM that forecast a series, beside a linear path."""

    kind = "series"
    spec_type = SeriesSpec
    default_hparams_set = "cnn_lstm"

    def __init__(self, spec: SeriesSpec, hparams: HParams, **kwargs: Any) -> None:
        # The inputs stay float32 in any precision, as the changes are in their last digits.
        super().__init__(spec, hparams, autocast=False, **kwargs)
        outputs = spec.horizon * spec.num_targets
        # Adam moves all weights at one pace, so these gains set how fast each path learns. Long
        # horizons overlap, which leaves few distinct examples, and the stack would memorise them.
        self.stack_gain = hparams.output_gain or min(1.0, (10 / outputs) ** 1.5)
        self.linear_gain = 4 / math.sqrt(spec.window)
        self.stack = _stack(spec.window, outputs, hparams, self.dtype_policy)
        shape = (None, spec.window, spec.num_inputs)
        for layer in self.stack:
            layer.build(shape)
            shape = layer.compute_output_shape(shape)
        self.linear = None
        if hparams.linear_skip:
            self.linear = keras.layers.Dense(
                spec.horizon,
                use_bias=False,
                kernel_initializer="zeros",
                name="linear",
                dtype="float32",
            )
            self.linear.build((None, spec.window))
        self.built = True

    @staticmethod
    def check_hparams(hparams: HParams) -> None:
        common_hparams.require_names(hparams, _HPARAMS, "cnn_lstm")
        common_hparams.require_ints(hparams, ("num_conv_layers", "num_hidden_layers"), 0)
        sizes = ("filters", "kernel_size", "lstm_steps", "hidden_size")
        common_hparams.require_ints(hparams, sizes, 1)
        common_hparams.require_range(hparams, ["dropout"], 1)
        common_hparams.require_range(hparams, ["output_gain"])
        if not (hparams.num_conv_layers or hparams.num_hidden_layers or hparams.linear_skip):
            raise Error("Without convolutions and LSTM layers, cnn_lstm needs linear_skip=true.")

    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        spec, x = self.spec, tf.cast(x, tf.float32)
        forecast, spread, hidden = 0.0, 1.0, x
        if self.hparams.normalize_windows:
            forecast, x = x[:, -1:, : spec.num_targets], x - x[:, -1:]
            mean, variance = tf.nn.moments(x, [1], keepdims=True)
            spreads = tf.sqrt(variance + _LEAST_VARIANCE)
            hidden, spread = (x - mean) / spreads, spreads[..., : spec.num_targets]
        if self.stack:
            for layer in self.stack:
                hidden = layer(hidden, training=training)
            change = tf.reshape(tf.cast(hidden, tf.float32), [-1, spec.horizon, spec.num_targets])
            forecast += self.stack_gain * spread * change
        if self.linear:  # One map serves every target.
            pasts = tf.transpose(x[..., : spec.num_targets], [0, 2, 1])
            futures = self.linear(tf.reshape(pasts, [-1, spec.window]))
            futures = tf.reshape(futures, [-1, spec.num_targets, spec.horizon])
            forecast += self.linear_gain * tf.transpose(futures, [0, 2, 1])
        return forecast


def _stack(steps: int, outputs: int, hparams: HParams, dtype: Any) -> list[keras.Layer]:
    """Return the layers from a window to a forecast, or none for a model that is only linear."""
    layers, stack = keras.layers, []
    for n in range(hparams.num_conv_layers):
        shrink = (steps / hparams.lstm_steps) ** (1 / (hparams.num_conv_layers - n))
        stride = max(1, math.ceil(shrink - 1e-9))
        width, before, steps = hparams.kernel_size + stride - 1, steps, math.ceil(steps / stride)
        # Padded at the start, and just so that the last step ends on the newest row.
        padding = (steps - 1) * stride + width - before
        stack += [
            layers.ZeroPadding1D((padding, 0), name=f"padding_{n}", dtype=dtype),
            layers.Conv1D(
                hparams.filters, width, stride, activation="relu", name=f"conv_{n}", dtype=dtype
            ),
        ]
    for n in range(hparams.num_hidden_layers):
        if stack:  # Outside the LSTM, whose default settings are what cuDNN asks for.
            stack.append(layers.Dropout(hparams.dropout, name=f"dropout_{n}", dtype=dtype))
        is_last = n == hparams.num_hidden_layers - 1
        stack.append(
            layers.LSTM(
                hparams.hidden_size, return_sequences=not is_last, name=f"lstm_{n}", dtype=dtype
            )
        )
    if not stack:
        return []
    return [
        *stack,
        layers.Flatten(name="flatten", dtype=dtype),
        layers.Dropout(hparams.dropout, name="dropout", dtype=dtype),
        layers.Dense(outputs, kernel_initializer="zeros", name="output", dtype=dtype),
    ]
