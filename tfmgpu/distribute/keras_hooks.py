"""The hooks into Keras, for what `strategy.run` does not reach.

A hook does what Keras always did unless it runs for one of our strategies.
tests/distribute/test_internals.py fails when a release moves what is hooked.
"""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src import backend
from keras.src.backend.tensorflow import trainer
from keras.src.losses import loss as loss_module
from keras.src.random import seed_generator
from keras.src.trainers import data_adapters
from keras.src.trainers import trainer as base_trainer

from tfmgpu.distribute import share as shares
from tfmgpu.distribute.keras_internals import move_into_scope
from tfmgpu.distribute.tf_internals import Strategy, current_replica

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
    strategy = _strategy_of(callbacks.model)
    if strategy:
        strategy._before_epoch_end(callbacks.model)
    stock(callbacks, epoch, logs)
    if strategy:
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
    if strategy:
        strategy._warn_of(strategy._find_divergence(callback.model))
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


@_hook(keras.optimizers.LossScaleOptimizer, "check_finite")
def _check_slices(stock: Any, optimizer: Any, grads: Any) -> Any:
    """Keras scatters an embedding's verdicts into a whole table, which only the host can do."""
    if current_replica() is not None:
        grads = [g.values if isinstance(g, tf.IndexedSlices) else g for g in grads]
    return stock(optimizer, grads)
