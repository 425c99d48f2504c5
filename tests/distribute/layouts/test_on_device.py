"""Placing layers by hand."""

import contextlib
import zipfile

import keras
import pytest
from keras import layers

import tfmgpu
from tests.distribute.layouts.cases import (
    DEVICES,
    assert_same_weights,
    backward_matmuls,
    device_of,
    masked,
    normal,
    partition_graphs,
    sentences,
)
from tests.distribute.reference import assert_close, create, fit
from tfmgpu.distribute import LayerSplitStrategy, MirroredStrategy, OnDevice

IDS, Y, X = sentences(8, 3, seed=0), normal(8, 3, 2), normal(8, 4)


def attending(wrap):
    ids = keras.Input((3,), dtype="int32")
    x = wrap(layers.Embedding(11, 4, mask_zero=True), "CPU:3")(ids)
    gru = masked(layers.GRU(4, return_sequences=True, return_state=True, unroll=True, name="gru"))
    x, state = wrap(gru, 2)(x)
    attention = layers.MultiHeadAttention(1, 4, use_bias=False, name="attention")
    x = wrap(attention, "/cpu:1")(x, x, use_causal_mask=True) + state[:, None]
    x = wrap(layers.Dropout(0.3), 1)(x)
    model = keras.Model(ids, layers.Dense(2)(x))
    model.compile(keras.optimizers.SGD(0.1, 0.9), "mse")
    return model


@pytest.mark.parametrize("strategy", [None, LayerSplitStrategy])
def test_a_wrapped_layer_trains_as_it_does_bare_and_wholly_on_its_device(strategy):
    bare = create(lambda: attending(lambda layer, device: layer))
    model = create(lambda: attending(OnDevice), strategy and strategy())
    with partition_graphs() as nodes:
        history = fit(model, IDS, Y)
    assert_close(history, fit(bare, IDS, Y))
    assert_same_weights(model, bare)
    devices = list(map(device_of, model.trainable_weights))
    assert devices[:-2] == [DEVICES[3], *[DEVICES[2]] * 3, *[DEVICES[1]] * 4]
    assert list(map(device_of, model.optimizer.momentums)) == devices
    matmuls = backward_matmuls(nodes)
    assert {d for d, names in matmuls.items() if any("gru" in n for n in names)} == {DEVICES[2]}


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.pair = [OnDevice(layers.Dense(4), device) for device in (2, 1)]

    def call(self, x):
        return self.pair[1](self.pair[0](x))


@pytest.mark.parametrize("strategy", [None, LayerSplitStrategy])
def test_weights_that_fit_builds_are_born_on_their_devices(strategy):
    model = create(Subclassed, strategy and strategy())
    model.compile("adam", "mse")
    fit(model, X, X)
    assert list(map(device_of, model.weights)) == [DEVICES[2]] * 2 + [DEVICES[1]] * 2
    assert (
        list(map(device_of, model.optimizer.variables[2:])) == [DEVICES[2]] * 4 + [DEVICES[1]] * 4
    )


def pair(wrap=OnDevice):
    stack = [wrap(layers.Dense(4, name=f"dense{device}"), device) for device in (1, 3)]
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile("sgd", "mse")
    return model


def test_the_strategy_fills_the_other_devices():
    def build():
        free = [layers.Dense(4, name=name) for name in "ab"]
        pinned = OnDevice(layers.Dense(4, name="inner"), 0, name="pinned")
        return keras.Sequential([keras.Input((4,)), *free, pinned, layers.ReLU(name="relu")])

    strategy = LayerSplitStrategy(3)
    expected = {"a": 1, "b": 2, "pinned": 0, "inner": 0, "relu": 0}
    assert strategy.placement(create(build, strategy)) == {
        n: DEVICES[d] for n, d in expected.items()
    }


def test_data_parallelism_ignores_it():
    model, bare = create(pair, MirroredStrategy(2)), create(lambda: pair(lambda layer, _: layer))
    assert_close(fit(model, X, X), fit(bare, X, X))


@pytest.mark.parametrize("strategy", [None, LayerSplitStrategy])
def test_a_model_saved_on_other_hardware_loads(tmp_path, strategy):
    model = create(pair)
    model.save(tmp_path / "here.keras")
    with (
        zipfile.ZipFile(tmp_path / "here.keras") as source,
        zipfile.ZipFile(tmp_path / "there.keras", "w") as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"device:CPU:3", b"device:GPU:6"))
    with strategy(3).scope() if strategy else contextlib.nullcontext():
        loaded = keras.saving.load_model(tmp_path / "there.keras")
    assert_close(loaded.predict_on_batch(X), model.predict_on_batch(X))
    assert list(map(device_of, loaded.weights)) == [DEVICES[1]] * 2 + [DEVICES[2]] * 2
    assert loaded.layers[1].get_config()["device"] == "/device:GPU:6"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((layers.ReLU(), "GPU:9"), "Choose from"),
        ((layers.ReLU(), 9), "only these"),
        ((layers.ReLU(), -1), "at least 0"),
        (("CPU:0", layers.ReLU()), "wraps a Keras layer"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(tfmgpu.Error, match=message):
        OnDevice(*arguments)
