"""Every private Keras name that the strategies use, and the hooks into Keras.

A hook does what Keras always did unless it runs for one of our strategies.
tests/distribute/test_internals.py fails when a release moves one of these names.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src import backend
from keras.src.backend.tensorflow import trainer
from keras.src.losses import loss as loss_module
from keras.src.trainers import trainer as base_trainer

from tfmgpu.distribute import share as shares
from tfmgpu.distribute.batches import Batch
from tfmgpu.distribute.tf_internals import Strategy, current_replica

concat = trainer.concat
supports_jit = base_trainer.model_supports_jit


def layers_of(model: keras.Model) -> list[keras.Layer]:
    """Return the model and all layers in it, at any depth."""
    return model._flatten_layers()


def seed_states(model: keras.Model) -> list[keras.Variable]:
    """Return the state of each of the model's seed generators."""
    return [generator.state for layer in layers_of(model) for generator in layer._seed_generators]


def stored(variable: keras.Variable) -> tf.Variable:
    """Return the TensorFlow variable behind a Keras one, whatever scope is open."""
    return variable._value


def overrides(model: keras.Model, method: str) -> bool:
    """Return whether the model brings its own `train_step`, `test_step` or the like."""
    return getattr(getattr(model, method), "__func__", None) is not getattr(trainer.Trainer, method)


def home_of(model: keras.Model) -> tf.distribute.Strategy | None:
    """Return the strategy in whose scope the model was created."""
    return model._distribute_strategy


def build(model: keras.Model, batch: Batch, with_loss: bool) -> None:
    """Create the variables that running on `batch` needs, without running anything."""
    if with_loss:
        model._symbolic_build(data_batch=batch)
    elif not all(layer.built for layer in layers_of(model)):
        x = keras.utils.unpack_x_y_sample_weight(batch)[0]
        x = keras.tree.map_structure(
            lambda t: None if t is None else keras.KerasTensor(t.shape, t.dtype.name), x
        )
        backend.compute_output_spec(model, x)


def forward(model: keras.Model, x: Any, y: Any, weights: Any, training: bool) -> tuple[Any, Any]:
    """Return the predictions and the loss, as Keras's own steps compute them."""
    y_pred = model(x, training=training) if model._call_has_training_arg else model(x)
    return y_pred, model._compute_loss(x, y, y_pred, weights, training=training)


def track_loss(model: keras.Model, loss: tf.Tensor, rows: Any) -> None:
    """Add `loss`, over so many rows, to the running mean in the logs."""
    model._loss_tracker.update_state(loss, sample_weight=rows)


@contextlib.contextmanager
def own_added_losses(model: keras.Model) -> Iterator[None]:
    """Keep this replica's `add_loss` terms while it waits for the other replicas.

    Layers hold them in plain lists, which the next replica's call would replace.
    """
    context = tf.distribute.get_replica_context()
    merge_call, layers = context.merge_call, layers_of(model)

    def keeping_losses(*args: Any, **kwargs: Any) -> Any:
        kept = [list(layer._losses) for layer in layers]
        for layer in layers:
            layer._losses.clear()
        result = merge_call(*args, **kwargs)
        for layer, losses in zip(layers, kept, strict=True):
            layer._losses[:] = losses
        return result

    context.merge_call = keeping_losses
    try:
        yield
    finally:
        del context.merge_call


_HOOKS: list[tuple[Any, str, Callable[..., Any]]] = []


def _hook(owner: Any, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a replacement for `owner.name`. It gets Keras's own as its first argument."""

    def register(replacement: Callable[..., Any]) -> Callable[..., Any]:
        _HOOKS.append((owner, name, replacement))
        return replacement

    return register


@functools.cache
def install_hooks() -> None:
    """Put the hooks in place; the first strategy to be created does."""

    def bind(stock: Any, replacement: Any) -> Any:
        @functools.wraps(stock)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return replacement(stock, *args, **kwargs)

        return tf.autograph.experimental.do_not_convert(hooked)

    for owner, name, replacement in _HOOKS:
        setattr(owner, name, bind(getattr(owner, name), replacement))


def _strategy_of(model: keras.Model) -> Any:
    strategy = model.distribute_strategy
    return strategy if isinstance(strategy, Strategy) else None


def _make_function(kind: str, stock: Any, model: keras.Model, force: bool = False) -> Any:
    strategy, attribute = _strategy_of(model), f"{kind}_function"
    if strategy is None:
        return stock(model, force)
    strategy._check(model)
    if force or getattr(model, attribute) is None:
        setattr(model, attribute, strategy._make_function(model, kind))
    return getattr(model, attribute)


for _kind in ("train", "test", "predict"):
    _hook(trainer.Trainer, f"make_{_kind}_function")(functools.partial(_make_function, _kind))


@_hook(trainer.Trainer, "_maybe_symbolic_build")
def _build_later(stock: Any, model: keras.Model, *args: Any, **kwargs: Any) -> None:
    """Keras draws a batch here and loses it. Our step builds the model from its first one."""
    if _strategy_of(model) is None:
        stock(model, *args, **kwargs)


@_hook(trainer.TFEpochIterator, "__init__")
def _feed(stock: Any, epochs: Any, distribute_strategy: Any = None, *args: Any, **kw: Any) -> None:
    if not isinstance(distribute_strategy, Strategy):
        stock(epochs, distribute_strategy, *args, **kw)
        return
    trainer.EpochIterator.__init__(epochs, *args, **kw)
    epochs._distribute_strategy = distribute_strategy
    epochs._distributed_dataset = distribute_strategy._feed(epochs.data_adapter.get_tf_dataset())


@_hook(base_trainer, "_uses_multi_replica_tf_distribute")
def _allow_jit(stock: Any, model: keras.Model) -> bool:
    return _strategy_of(model) is None and stock(model)


@_hook(loss_module, "scale_loss_for_distribution")
@_hook(loss_module, "unscale_loss_for_distribution")
def _leave_unscaled(stock: Any, value: Any) -> Any:
    return stock(value) if shares.current_share() is None else value


@_hook(loss_module, "reduce_weighted_values")
def _reduce_loss(
    stock: Any,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    share = shares.current_share()
    if share is None or reduction is None or reduction == "none":
        return stock(values, sample_weight, mask, reduction, dtype)
    weighted = stock(values, sample_weight, mask, "none", dtype)
    if weighted.shape.rank == 0:
        return weighted
    weights = loss_module.apply_mask(sample_weight, mask, weighted.dtype, "sum")
    if weights is not None:
        weights = keras.ops.convert_to_tensor(weights, weighted.dtype)
    return shares.reduce_loss(share, weighted, weights, mask, reduction)


@_hook(keras.metrics.Mean, "update_state")
def _weigh_scalar(stock: Any, metric: Any, values: Any, sample_weight: Any = None) -> Any:
    """A scalar counts once for the whole batch, not once for each share of it."""
    share = shares.current_share()
    if share is not None and sample_weight is None and getattr(values, "shape", ()) == ():
        sample_weight = share.fraction
    return stock(metric, values, sample_weight)


@_hook(keras.layers.BatchNormalization, "_moments")
def _moments(stock: Any, layer: Any, inputs: tf.Tensor, mask: Any) -> Any:
    in_our_step = shares.current_share() is not None  # Where no replica runs without rows.
    if current_replica() is None or (in_our_step and not layer.synchronized):
        return stock(layer, inputs, mask)
    return shares.moments(inputs, mask, list(layer._reduction_axes), layer.synchronized)


@_hook(keras.random.SeedGenerator, "next")
def _next_seed(stock: Any, generator: Any, ordered: bool = True) -> Any:
    seed, share = stock(generator, ordered), shares.current_share()
    stream = current_replica() if share is None else share.stream
    return seed if stream is None else shares.fork_seed(seed, stream)


@_hook(backend.Variable, "_direct_assign")
def _note_write(stock: Any, variable: keras.Variable, value: Any) -> None:
    share = shares.current_share()
    if share is not None:
        share.written[id(variable)] = variable
    stock(variable, value)
