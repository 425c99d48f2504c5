"""Gradients, slots and updates stay on the devices of their ops and variables."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfmgpu
from tests.distribute.layouts.cases import (
    DEVICES,
    backward_matmuls,
    device_of,
    normal,
    partition_graphs,
)
from tests.distribute.reference import assert_close
from tfmgpu import optimizers
from tfmgpu.optimizers import compute_gradients

X = tf.constant(normal(5, 3, 4))


class Chain:
    """An RNN on the second device, and a dense layer on the third."""

    def __init__(self, devices=DEVICES[1:3], **options):
        keras.utils.set_random_seed(0)
        rnn = keras.layers.SimpleRNN(4, name="rnn", **options)
        self.stages = list(zip([rnn, keras.layers.Dense(4, name="dense")], devices, strict=True))
        self.loss()
        self.variables = [v for layer, _ in self.stages for v in layer.trainable_weights]

    def loss(self):
        x = X
        for layer, device in self.stages:
            with tf.device(device):
                x = layer(x)
        return tf.reduce_mean(x**2)

    def taped(self):
        with tf.GradientTape() as tape:
            loss = self.loss()
        return tape.gradient(loss, self.variables)


@pytest.mark.parametrize("form", ["eager", "callable", "tensor"])
def test_backward_ops_run_beside_their_forward_ops(form):
    chain = Chain()

    def gradients():
        pairs = compute_gradients(chain.loss() if form == "tensor" else chain.loss, chain.variables)
        assert all(ours is given for (_, ours), given in zip(pairs, chain.variables, strict=True))
        return [gradient for gradient, _ in pairs]

    with partition_graphs() as nodes:
        found = (gradients if form == "eager" else tf.function(gradients))()
    assert_close(found, chain.taped())
    returned = [device for device in DEVICES for node in nodes[device] if node.op == "_Retval"]
    assert set(returned) == set(map(device_of, chain.variables))
    matmuls = backward_matmuls(nodes)
    assert not matmuls[DEVICES[0]]
    assert matmuls[DEVICES[1]] and all("rnn" in name for name in matmuls[DEVICES[1]])
    assert matmuls[DEVICES[2]] and all("dense" in name for name in matmuls[DEVICES[2]])


def test_without_colocation_the_backward_pass_piles_up_on_the_first_device():
    chain, optimizer = Chain(), optimizers.SGD()

    @tf.function
    def gradients():
        return [g for g, _ in optimizer.compute_gradients(chain.loss, chain.variables, False)]

    with partition_graphs() as nodes:
        found = gradients()
    assert_close(found, chain.taped())
    assert [device for device, names in backward_matmuls(nodes).items() if names] == DEVICES[:1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adafactor"])
def test_optimizers_match_keras_and_move_only_scalars(name):
    options = {"learning_rate": 0.05, "global_clipnorm": 0.1, "weight_decay": 0.1}
    options |= {"momentum": 0.9} if name == "SGD" else {}
    ours, stock = getattr(optimizers, name)(**options), getattr(keras.optimizers, name)(**options)
    chain, reference = Chain(unroll=True), Chain(DEVICES[:1] * 2, unroll=True)
    step = tf.function(lambda: ours.minimize(chain.loss, chain.variables))
    with partition_graphs() as nodes:
        step()
    ours.minimize(chain.loss, chain.variables)
    for _ in range(2):
        stock.apply(reference.taped(), reference.variables)
    assert_close([v.numpy() for v in chain.variables], [v.numpy() for v in reference.variables])

    for slot, twin in zip(ours.variables[2:], stock.variables[2:], strict=True):
        assert_close(slot.numpy(), twin.numpy())
        assert device_of(slot) in DEVICES[1:3]
    graph = step.get_concrete_function().graph
    for op in graph.get_operations():
        arrays = [t for t in op.inputs if t.dtype == tf.float32 and t.shape.num_elements() != 1]
        if op.name.startswith(ours.name):
            assert {t.device for t in arrays} <= {op.device}, op.name
    assert any(node.name.startswith(ours.name) for node in nodes[DEVICES[2]])

    copy = keras.optimizers.deserialize(keras.optimizers.serialize(ours))
    assert type(copy) is type(ours)
    assert copy.get_config() == ours.get_config()


def test_plain_variables_sparse_and_missing_gradients_and_a_loss_scale():
    table, unused = tf.Variable(normal(4, 2)), tf.Variable(1.0)
    with tf.device(DEVICES[1]):
        factor = tf.Variable(3.0)

    def loss():
        return tf.reduce_sum(tf.gather(table, [1, 1])) * factor

    (rows, _), (nothing, _), (number, _) = compute_gradients(loss, [table, unused, factor])
    assert rows.indices.numpy().tolist() == [1, 1]
    assert nothing is None
    np.testing.assert_allclose(number, 2 * normal(4, 2)[1].sum(), 1e-6)
    optimizers.SGD(1.0, loss_scale_factor=128).minimize(loss, [factor])
    np.testing.assert_allclose(factor, 3 - number, 1e-6)


def test_mistakes_are_named():
    variable = tf.Variable(1.0)
    for loss, variables, message in [
        (variable * 2, [variable], "already computed"),
        (lambda: variable * 2, [], "no variables"),
        (lambda: variable * 2, [tf.ones([])], "Expected variables"),
        (lambda: None, [variable], "must return a tensor"),
    ]:
        with pytest.raises(tfmgpu.Error, match=message):
            compute_gradients(loss, variables)


def test_private_names_are_still_there():
    used = [
        (tf.Operation, "_set_device _update_input"),
        (tf.function(lambda: tf.ones([])).get_concrete_function().outputs[0].op, "_original_op"),
        (keras.Variable(1.0), "_value _initialize"),
        (tf.Variable(1.0), "_unique_id _distribute_strategy"),
        (keras.optimizers.SGD(), "_variables _trainable_variables"),
    ]
    missing = [name for owner, names in used for name in names.split() if not hasattr(owner, name)]
    assert not missing, f"A release has moved {missing}: update tfmgpu/optimizers/internals.py."
