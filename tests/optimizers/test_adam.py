"""The fused Adam against Keras's."""

import keras
import numpy as np
import pytest

import tfmgpu
from tests.distribute.reference import (
    assert_close,
    create,
    fit,
    mlp,
    partition_nodes,
    regression,
    sentences,
)

X, Y = regression(20)


@pytest.mark.parametrize(
    ("devices", "options"),
    [
        (0, {}),
        (0, {"amsgrad": True}),
        (2, {"beta_2": 0.9999, "epsilon": 1e-3, "weight_decay": 0.1, "global_clipnorm": 0.5}),
    ],
)
def test_equals_keras_adam(devices, options):
    strategy = tfmgpu.MirroredStrategy(devices) if devices else None
    model = create(lambda: mlp(optimizer=tfmgpu.optimizers.Adam(0.05, **options)), strategy)
    reference = create(lambda: mlp(optimizer=keras.optimizers.Adam(0.05, **options)))
    ops = {node.op for node in partition_nodes(lambda: fit(model, X, Y, epochs=5))}
    fit(reference, X, Y, epochs=5)
    assert_close(model.get_weights(), reference.get_weights(), 2e-6)
    assert ("ResourceApplyAdam" in ops) != options.get("amsgrad", False)


def test_sparse_gradients_and_saving(tmp_path):
    def trained(kind):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((5,), dtype="int32"), keras.layers.Embedding(9, 3)])
        model.compile(kind(0.05), keras.losses.SparseCategoricalCrossentropy(True))
        fit(model, *sentences(20))
        return model

    model = trained(tfmgpu.optimizers.Adam)
    assert_close(model.get_weights(), trained(keras.optimizers.Adam).get_weights(), 0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert type(loaded) is tfmgpu.optimizers.Adam
    np.testing.assert_array_equal(loaded.variables[-1], model.optimizer.variables[-1])
