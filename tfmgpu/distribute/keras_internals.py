"""Every private Keras name that the strategies use, and the hooks into Keras.

A hook does what Keras always did unless it runs for one of our strategies.
tests/distribute/test_internals.py fails when a release moves one of these names.
"""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src import backend
from keras.src.backend.common import stateless_scope
from keras.src.backend.tensorflow import trainer
from keras.src.losses import loss as loss_module
from keras.src.random import seed_generator
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.trainers import data_adapters
from keras.src.trainers import trainer as base_trainer

from tfmgpu.distribute import share as shares
from tfmgpu.distribute.batches import Batch
from tfmgpu.distribute.tf_internals import Strategy, copies, current_replica

concat = trainer.concat
supports_jit = base_trainer.model_supports_jit


def layers_of(model: keras.Model) -> list[keras.Layer]:
    """Return the model and all layers in it, at any depth."""
    return model._flatten_layers()


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Return the layers directly inside a layer or a model."""
    return layer._flatten_layers(include_self=False, recursive=False)


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Return the layer's weights and seeds, without those of the layers in it."""
    seeds = [generator.state for generator in layer._seed_generators]
    return [*layer._trainable_variables, *layer._non_trainable_variables, *seeds]


def is_inferring_shapes() -> bool:
    """Return whether Keras calls layers only to build them or to learn their shapes."""
    return stateless_scope.in_stateless_scope()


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


def is_built(model: keras.Model) -> bool:
    """Return whether all layers have their variables."""
    return all(layer.built for layer in layers_of(model))


def frozen_weights(model: keras.Model) -> list[keras.Variable]:
    """Return the weights that would be trained had they not been frozen."""
    return [v for layer in layers_of(model) for v in layer._trainable_variables if not v.trainable]


def adds_losses(layer: keras.Layer) -> bool:
    """Return whether the layer itself called `add_loss` when it last ran."""
    return bool(layer._losses)


def own_seed_generators(layer: keras.Layer) -> list[keras.random.SeedGenerator]:
    """Return the layer's seed generators, without those of the layers in it."""
    return layer._seed_generators


def as_dataset(x: Any, y: Any, batch_size: int | None) -> tf.data.Dataset:
    """Return the batches that `fit` would draw from `x` and `y`, unshuffled."""
    return data_adapters.get_data_adapter(x, y, batch_size=batch_size).get_tf_dataset()


def build(model: keras.Model, batch: Batch, with_loss: bool) -> None:
    """Create the variables of the model, and maybe its metrics, without running anything."""
    if with_loss:
        optimizer, vars(model)["optimizer"] = model.optimizer, None  # Only training needs slots.
        try:
            model._symbolic_build(data_batch=batch)
        finally:
            vars(model)["optimizer"] = optimizer
    elif not is_built(model):
        x = keras.utils.unpack_x_y_sample_weight(batch)[0]
        x = keras.tree.map_structure(
            lambda t: None if t is None else keras.KerasTensor(t.shape, t.dtype.name), x
        )
        backend.compute_output_spec(model, x)


def move_into_scope(optimizer: keras.Optimizer) -> None:
    """Recreate the few variables of an optimizer that has no slots yet, in the open scope."""
    strategy = tf.distribute.get_strategy()
    if optimizer._distribution_strategy is not strategy and not optimizer.built:
        optimizer._distribution_strategy = strategy
        for variable in optimizer._variables:
            first, *_ = copies(stored(variable)) or [stored(variable)]
            variable._initialize(first.numpy())
    for inner in [
        getattr(optimizer, "inner_optimizer", None),
        *getattr(optimizer, "optimizers", ()),
    ]:
        if inner is not None:
            move_into_scope(inner)


class Saveable(KerasSaveable):
    """State that Keras saves and loads along with the model whose attribute it is.

    A model without the attribute ignores that part of the file.
    """

    def _obj_type(self) -> str:
        return "Optimizer"


@contextlib.contextmanager
def no_random_draws() -> Iterator[None]:
    """Make Keras's dropout keep everything, and its common distributions give their means."""

    def constant(shape: Any, value: Any, dtype: Any) -> tf.Tensor:
        dtype = dtype or keras.config.floatx()
        return tf.zeros(shape, dtype) + tf.cast(value, dtype)

    def normal(
        shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
    ) -> Any:
        return constant(shape, mean, dtype)

    def uniform(
        shape: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: Any = None
    ) -> Any:
        return constant(shape, (minval + maxval) / 2, dtype)

    def dropout(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return inputs

    fixed = {"normal": normal, "truncated_normal": normal, "uniform": uniform, "dropout": dropout}
    stock = {name: getattr(backend.random, name) for name in fixed}
    vars(backend.random).update(fixed)
    try:
        yield
    finally:
        vars(backend.random).update(stock)


def forward(model: keras.Model, x: Any, y: Any, weights: Any, training: bool) -> tuple[Any, Any]:
    """Return the predictions and the loss, as Keras's own steps compute them."""
    y_pred = model(x, training=training) if model._call_has_training_arg else model(x)
    loss = model._compute_loss(x, y, y_pred, weights, training=training)
    share = shares.current_share()
    if share is not None and overrides(model, "compute_loss") and loss.shape.rank == 0:
        loss = share.scalar(loss)
    return y_pred, loss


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


hook_train_step = _hook(trainer.Trainer, "train_step")


@functools.cache
def install_hooks() -> None:
    """Put the hooks in place; the first strategy or `OnDevice` to be created does."""
    for hook in _HOOKS:
        _install(*hook)


@functools.cache
def route_layer_calls(route: Callable[..., Any]) -> None:
    """Send every call of a layer through `route(stock, layer, *args, **kwargs)`."""
    _install(keras.Layer, "__call__", route)


def _install(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs)

    setattr(owner, name, tf.autograph.experimental.do_not_convert(hooked))


def _strategy_of(model: keras.Model) -> Any:
    strategy = getattr(model, "distribute_strategy", None)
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


@_hook(base_trainer.BaseTrainer, "compile")
def _compile(stock: Any, model: keras.Model, *args: Any, **kwargs: Any) -> None:
    """Compile in the model's scope, wherever the call and its optimizer were made."""
    strategy = getattr(model, "_distribute_strategy", None)
    if not isinstance(strategy, Strategy):
        stock(model, *args, **kwargs)
        return
    with strategy.scope():
        stock(model, *args, **kwargs)
        if model.optimizer is not None:
            move_into_scope(model.optimizer)
    strategy._on_compile(model)


@_hook(keras.callbacks.CallbackList, "on_train_end")
def _end_of_fit(stock: Any, callbacks: Any, logs: Any = None) -> None:
    strategy = getattr(callbacks.model, "_distribute_strategy", None)
    if isinstance(strategy, Strategy):
        strategy._on_train_end(callbacks.model)
    stock(callbacks, logs)


@_hook(keras.callbacks.CallbackList, "on_epoch_end")
def _end_of_epoch(stock: Any, callbacks: Any, epoch: int, logs: Any = None) -> None:
    stock(callbacks, epoch, logs)
    if strategy := _strategy_of(callbacks.model):
        strategy._on_epoch_end(callbacks.model)


@_hook(base_trainer.BaseTrainer, "_get_metrics_result_or_logs")
def _final_metrics(stock: Any, model: keras.Model, logs: Any) -> Any:
    if strategy := _strategy_of(model):
        strategy.combine_metrics(model)
    return stock(model, logs)


@_hook(keras.callbacks.CallbackList, "set_model")
def _leave_logs_to_chief(stock: Any, callbacks: Any, model: keras.Model) -> None:
    strategy = _strategy_of(model)
    if strategy and not strategy._writes_files():
        kinds = (
            keras.callbacks.CSVLogger,
            keras.callbacks.ProgbarLogger,
            keras.callbacks.TensorBoard,
        )
        callbacks.callbacks = [each for each in callbacks.callbacks if not isinstance(each, kinds)]
    stock(callbacks, model)


@_hook(keras.callbacks.ModelCheckpoint, "_save_model")
@_hook(keras.callbacks.BackupAndRestore, "_save_model")
def _leave_saving_to_chief(stock: Any, callback: Any, *args: Any, **kwargs: Any) -> None:
    strategy = _strategy_of(callback.model)
    if strategy is None or strategy._writes_files():
        stock(callback, *args, **kwargs)
    if strategy:
        strategy._after_saving(callback.model)


@_hook(keras.callbacks.BackupAndRestore, "on_train_end")
def _leave_deleting_to_chief(stock: Any, callback: Any, logs: Any = None) -> None:
    strategy = _strategy_of(callback.model)
    if strategy is None or strategy._writes_files():
        stock(callback, logs)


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
    distribute_strategy._expect_batches(epochs.num_batches)
    # Keras's other adapters prefetch on the host already.
    prefetched = not isinstance(epochs.data_adapter, data_adapters.TFDatasetAdapter)
    dataset = epochs.data_adapter.get_tf_dataset()
    epochs._distributed_dataset = distribute_strategy._feed(dataset, prefetched)


@_hook(base_trainer.BaseTrainer, "_resolve_auto_jit_compile")
def _auto_jit(stock: Any, model: keras.Model) -> bool:
    strategy = _strategy_of(model)
    return stock(model) if strategy is None else strategy._prefers_xla(model)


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
        return share.scalar(weighted)
    weights = loss_module.apply_mask(sample_weight, mask, weighted.dtype, "sum")
    if weights is not None:
        weights = keras.ops.convert_to_tensor(weights, weighted.dtype)
    return shares.reduce_loss(share, weighted, weights, mask, reduction)


@_hook(trainer.Trainer, "_aggregate_additional_loss")
def _added_loss(stock: Any, model: keras.Model, loss: tf.Tensor) -> tf.Tensor:
    share = shares.current_share()
    return stock(model, loss) if share is None else share.scalar(stock(model, loss))


@_hook(keras.metrics.Mean, "update_state")
def _weigh_scalar(stock: Any, metric: Any, values: Any, sample_weight: Any = None) -> Any:
    """A scalar counts once for the whole batch, not once for each share of it."""
    share = shares.current_share()
    is_scalar = isinstance(values, numbers.Number) or getattr(values, "shape", None) == ()
    if share is not None and sample_weight is None and is_scalar:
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
    seed, share, replica = stock(generator, ordered), shares.current_share(), current_replica()
    if share is not None:
        return shares.fork_seed(seed, share.stream)
    if replica is None:
        return seed
    return shares.fork_seed(seed, tf.distribute.get_strategy().extended.first_replica + replica)


@_hook(seed_generator, "global_seed_generator")
def _unseeded_draws(stock: Any) -> Any:
    """Keras keeps one such generator a thread, and replicas run in short-lived threads."""
    return stock() if current_replica() is None else tf.distribute.get_strategy()._seeds


@_hook(backend.Variable, "_direct_assign")
def _note_write(stock: Any, variable: keras.Variable, value: Any) -> None:
    share = shares.current_share()
    if share is not None:
        share.written[id(variable)] = variable
    stock(variable, value)
