"""What our optimizers add to Keras's: gradients, slots and updates stay on their devices."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfmgpu.optimizers import gradients, internals, op_placement


class Colocated(keras.Optimizer):
    """An optimizer for variables that are spread over devices."""

    @internals.unconverted
    def compute_gradients(
        self,
        loss: Callable[[], Any] | tf.Tensor,
        var_list: Iterable[Any],
        colocate_gradients_with_ops: bool = True,
    ) -> list[tuple[Any, Any]]:
        """Return `(gradient, variable)` pairs for `apply_gradients`.

        The arguments are those of `tfmgpu.compute_gradients`. With a `loss_scale_factor`, the
        gradients are those of the scaled loss, as `apply_gradients` expects.
        """
        scaled = loss
        if self.loss_scale_factor is not None:
            scaled = (lambda: self.scale_loss(loss())) if callable(loss) else self.scale_loss(loss)
        return gradients.compute_gradients(
            scaled, var_list, colocate_gradients_with_ops=colocate_gradients_with_ops
        )

    @internals.unconverted
    def minimize(
        self,
        loss: Callable[[], Any] | tf.Tensor,
        var_list: Iterable[Any],
        colocate_gradients_with_ops: bool = True,
    ) -> None:
        """Take one step: `compute_gradients`, then `apply_gradients`."""
        self.apply_gradients(self.compute_gradients(loss, var_list, colocate_gradients_with_ops))

    @internals.unconverted
    def build(self, variables: list[Any]) -> None:
        super().build(variables)
        gather_slots(self)

    def add_variable_from_reference(self, reference_variable: Any, *args: Any, **kw: Any) -> Any:
        device = internals.device_of(reference_variable)
        if device is None:
            return super().add_variable_from_reference(reference_variable, *args, **kw)
        with tf.init_scope(), tf.device(device):
            return super().add_variable_from_reference(reference_variable, *args, **kw)

    @internals.unconverted
    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        apply = super().apply
        variables = internals.known_variables(self)
        if trainable_variables is not None:
            variables = trainable_variables = list(trainable_variables)
        if not gradients.span_devices(variables):
            apply(grads, trainable_variables)
            return
        if not self.built:
            with tf.init_scope(), keras.name_scope(self.name, caller=self):
                self.build(variables)

        def placed() -> None:
            with updating_in_place():
                apply(grads, trainable_variables)

        if tf.executing_eagerly():
            gradients.run_as_graph(placed)
        else:
            placed()


class LoneReplica(tf.distribute.ReplicaContext):
    """The context of a replica that has nobody to wait for."""

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        return value


@contextlib.contextmanager
def updating_in_place() -> Iterator[None]:
    """Keep the ops of any Keras optimizer beside their variables, in the graph being traced."""
    with contextlib.ExitStack() as stack:
        if not tf.distribute.has_strategy():
            # Even with one replica, Keras would send all gradients through one op to sum them.
            stack.enter_context(LoneReplica(tf.distribute.get_strategy(), 0))
        stack.enter_context(op_placement.placing_at_once())
        yield


def gather_slots(optimizer: keras.Optimizer) -> None:
    """Move each slot of any Keras optimizer to its variable's device."""
    for variable, slot in internals.slots(optimizer):
        if device := internals.device_of(variable):
            internals.move(slot, device)
