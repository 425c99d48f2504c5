"""Private names, on their way to tf_internals and keras_internals."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import stateless_scope
from tensorflow.python.distribute import distribute_lib

from tfmgpu.distribute import tf_internals
from tfmgpu.optimizers import flow

HOST = "/device:CPU:0"


class SplitExtended(tf_internals.Extended):
    """One replica that spans devices. Its variables are plain ones, born on the host."""

    def __init__(self, strategy: Any, device: str) -> None:
        super().__init__(strategy, [device], tf.distribute.ReductionToOneDevice())
        self._retrace_functions_for_each_device = False

    @contextlib.contextmanager
    def alone(self, replica: int) -> Iterator[None]:
        context = tf_internals._AloneContext(self._container_strategy(), replica)
        with self._confined((replica,), alone=True), context:
            yield

    def _call_for_each_replica(self, fn: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = self._local_results((args, kwargs))[0]
        with self.alone(0), tf.device(self._devices[0]), flow.placing_at_once():
            return fn(*args, **kwargs)

    def _create_variable(self, next_creator: Any, **kwargs: Any) -> Any:
        neighbour = kwargs.pop("colocate_with", None)
        with tf.init_scope(), tf.device(HOST if neighbour is None else neighbour.device):
            return next_creator(**kwargs)

    def _validate_colocate_with_variable(self, colocate_with_variable: Any) -> None:
        pass

    def _update(self, var: Any, fn: Any, args: Any, kwargs: Any, group: bool) -> Any:
        with tf.device(var.device), distribute_lib.UpdateContext(0):
            result = fn(var, *args, **kwargs)
        return result if group else (result,)


def inner_graphs(op: tf.Operation) -> list[tf.Graph]:
    """Return the bodies of a loop, a branch or a function call."""
    if op.type in ("PartitionedCall", "StatefulPartitionedCall"):
        graph = op.graph._get_function(op.get_attr("f").name).cached_graph
        return [] if graph is None else [graph]
    names = ("_body_graph", "_true_graph", "_false_graph")
    return [getattr(op, name) for name in names if hasattr(op, name)]


def run_after(op: tf.Operation, earlier: tf.Operation) -> None:
    """Make an op of a graph that is still being traced wait for another."""
    op._add_control_input(earlier)


def create_op(like: tf.Operation, inputs: list[tf.Tensor], name: str) -> tf.Operation:
    """Return a new op with the type and the attributes of another, but none of its ties."""
    attrs = {key: value for key, value in like.node_def.attr.items() if key != "_class"}
    dtypes = [output.dtype for output in like.outputs]
    return like.graph._create_op_internal(like.type, inputs, dtypes, name=name, attrs=attrs)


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


@functools.cache
def route_layer_calls(route: Any) -> None:
    """Send every call of a layer through `route(stock, layer, *args, **kwargs)`."""
    stock = keras.Layer.__call__

    @functools.wraps(stock)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return route(stock, *args, **kwargs)

    keras.Layer.__call__ = tf.autograph.experimental.do_not_convert(hooked)
