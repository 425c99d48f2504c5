"""Replicas that should be equal are compared, so that a faulty link cannot go unnoticed."""

import keras
import numpy as np
import pytest

import tfmgpu
from tests.distribute.reference import assert_replicas_agree, create, fit, mlp, regression


def change_one_copy(model, change, replica=-1):
    copy = model.weights[0].value.values[replica]
    copy.assign(change(copy.numpy()))


def with_first_element(value):
    return lambda array: np.where(np.arange(array.size).reshape(array.shape), array, value)


@pytest.mark.parametrize("change", [np.zeros_like, *map(with_first_element, [0.01, np.nan])])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_copy_that_differs_is_named(change, frozen):
    strategy = tfmgpu.MirroredStrategy(3)
    model = create(mlp, strategy)
    model.layers[0].trainable = not frozen
    strategy.check_replicas(model)
    change_one_copy(model, change)
    with pytest.raises(tfmgpu.Error, match=f"{model.weights[0].path}' differ.*faulty link"):
        strategy.check_replicas(model)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_a_difference_in_the_last_bit_is_removed(dtype):
    def build():
        model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(4, dtype=dtype)])
        model.compile("sgd", "mse")
        return model

    strategy = tfmgpu.MirroredStrategy(2)
    model = create(build, strategy)
    change_one_copy(model, lambda array: np.nextafter(array, np.zeros_like(array)))
    strategy.check_replicas(model)
    assert_replicas_agree(model)


def test_between_averagings_only_a_group_must_agree():
    strategy = tfmgpu.PeriodicAveragingStrategy(4, averaging_frequency=9, group_size=2)
    model = create(mlp, strategy)
    model.train_on_batch(*regression(8))
    own = [copy.numpy() for copy in model.weights[0].value.values]
    model.predict_on_batch(regression(8)[0])  # The replicas now show their mean.
    strategy.check_replicas(model)
    np.testing.assert_array_equal([copy.numpy() for copy in model.weights[0].value.values], own)
    assert not np.allclose(own[0], own[2])
    change_one_copy(model, np.zeros_like)
    with pytest.raises(tfmgpu.Error, match="differ"):
        strategy.check_replicas(model)


def test_a_checkpoint_callback_warns(tmp_path, caplog):
    model = create(mlp, tfmgpu.MirroredStrategy(2))
    saving = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")
    fit(model, *regression(10), epochs=1, callbacks=[saving])
    assert "differ" not in caplog.text
    change_one_copy(model, np.zeros_like)
    fit(model, *regression(10), epochs=1, callbacks=[saving])
    assert "kernel' differ" in caplog.text
