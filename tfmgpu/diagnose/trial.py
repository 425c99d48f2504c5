"""Short, repeatable trainings: in float32, with random layers off."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfmgpu.distribute import Strategy
from tfmgpu.distribute.batches import Batch
from tfmgpu.distribute.compat import keras_internals
from tfmgpu.errors import Error

_HALF = ("float16", "bfloat16")


@dataclasses.dataclass
class Trial:
    """A trained model, its weights and the logs of each step."""

    model: keras.Model
    weights: list[np.ndarray]
    logs: list[dict[str, Any]]

    def mean_loss(self, batches: Sequence[Batch]) -> float:
        """Return the trained model's loss over these batches."""
        with keras_internals.no_random_draws():
            logs = [self.model.test_on_batch(*batch, return_dict=True) for batch in batches]
        return float(np.mean([entry.get("loss", np.nan) for entry in logs]))


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Switch TensorFloat-32 off, in which recent GPUs round float32 matmuls to three digits."""
    was_on = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_on)


def prepare(
    build_model: Callable[[], keras.Model], batch: Batch, strategy: Strategy | None
) -> keras.Model:
    """Return a new model, built for `batch`, in the strategy's scope if there is one."""
    policy = keras.config.dtype_policy()
    try:
        if policy.compute_dtype in _HALF:
            keras.config.set_dtype_policy("float32")
        with strategy.scope() if strategy else contextlib.nullcontext():
            model = build_model()
            if not isinstance(model, keras.Model) or not model.compiled:
                raise Error(f"build_model() must return a compiled Keras model, got {model!r}.")
            _make_plain(model)
            if not keras_internals.is_built(model):
                with contextlib.suppress(NotImplementedError):  # A model without `call`.
                    model(batch[0])
                _make_plain(model)  # Layers that were only created just now.
    finally:
        keras.config.set_dtype_policy(policy)
    return model


def train(model: keras.Model, start: list[np.ndarray], batches: Sequence[Batch]) -> Trial:
    """Train `model` from the weights `start`."""
    if [weight.shape for weight in model.weights] != [value.shape for value in start]:
        raise Error("build_model() must return the same architecture every time it is called.")
    model.set_weights(start)
    with keras_internals.no_random_draws():
        logs = [model.train_on_batch(*batch, return_dict=True) for batch in batches]
    if isinstance(model.distribute_strategy, Strategy):
        model.distribute_strategy.synchronize(model)
    return Trial(model, model.get_weights(), logs)


def _make_plain(model: keras.Model) -> None:
    for layer in keras_internals.layers_of(model):
        if layer.compute_dtype in _HALF and layer.variable_dtype == "float32":
            layer.dtype_policy = "float32"
        # Such as the image augmentations, which draw in ways that have no neutral value.
        is_leaf = len(keras_internals.layers_of(layer)) == 1 and not layer.weights
        draws = keras_internals.own_seed_generators(layer)
        if is_leaf and draws and "training" in inspect.signature(layer.call).parameters:
            vars(layer)["call"] = _as_in_inference(layer.call)


def _as_in_inference(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def in_inference(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(call).bind(*args, **kwargs)
        bound.arguments["training"] = False
        return call(*bound.args, **bound.kwargs)

    return in_inference
