"""Metrics over all workers, such that reading one never has to wait.

A metric's variables are sums. After an exchange every worker holds the cluster's totals. Before
they are added to again, all workers but the chief clear theirs.
"""

from typing import Any

import keras
import tensorflow as tf

from tfmgpu.distribute import keras_internals
from tfmgpu.distribute.tf_internals import copies


def own_totals(model: keras.Model) -> list[tf.Tensor]:
    """Return the sums over this worker's replicas."""
    return [tf.add_n([copy.read_value() for copy in each]) for each in _sums(model)]


def assign(model: keras.Model, totals: list[tf.Tensor]) -> None:
    """Make the replicas' values add up to `totals`."""
    for (first, *others), total in zip(_sums(model), totals, strict=True):
        first.assign(total)
        for copy in others:
            copy.assign(tf.zeros_like(total))


def clear(model: keras.Model) -> None:
    """Set all sums to zero."""
    assign(model, [tf.zeros(first.shape, first.dtype) for first, *_ in _sums(model)])


def _sums(model: keras.Model) -> list[tuple[Any, ...]]:
    stored = {id(v): v for v in map(keras_internals.stored, model.metrics_variables)}.values()
    return [copies(v) for v in stored if copies(v) and v.aggregation == tf.VariableAggregation.SUM]
