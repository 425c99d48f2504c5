"""`verify` passes sound models, and names what was planted in the others."""

import json

import keras
import pytest
import tensorflow as tf
from keras import layers, ops

import tfmgpu
from tests.distribute.reference import mlp, regression

X, Y = regression(21)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def verify(build, *data, **options):
    options = {"batch_size": 7, "steps": 4, "strategy": tfmgpu.MirroredStrategy(2)} | options
    return tfmgpu.verify(build, *data or (X, Y), **options)


class Sampling(layers.Layer):
    def call(self, x):
        return x + keras.random.normal(ops.shape(x), dtype=x.dtype)


def test_random_layers_and_mixed_precision_are_switched_off():
    def build():
        keras.config.set_dtype_policy("mixed_bfloat16")
        image = [layers.Reshape((2, 2, 1)), layers.RandomFlip(), layers.Flatten()]
        return mlp(layers.Dropout(0.5), Sampling(), *image, optimizer="adam")

    endless = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(21).batch(7).repeat()
    result = verify(build, endless, batch_size=None, strategy=None)
    assert result.ok
    assert result.max_difference < 1e-6
    assert str(result).startswith("OK: after 4 steps on 4 device")
    assert json.loads(json.dumps(result.as_dict()))["causes"] == []
    assert keras.config.dtype_policy().name == "float32"


def test_rounding_that_the_optimizer_magnifies_is_no_difference():
    def build():  # The bias before the normalization has no gradient but rounding.
        middle = layers.Dense(4), layers.BatchNormalization(synchronized=True)
        return mlp(*middle, optimizer=keras.optimizers.Adam(0.01, epsilon=1e-9))

    result = verify(build)
    assert result.max_difference > 1e-4
    assert result.ok
    assert "rounding" in str(result)


class Centre(layers.Layer):
    def call(self, x):
        return x - ops.mean(x, axis=0)


class Noise(layers.Layer):
    def call(self, x):
        return x + tf.random.normal(tf.shape(x))


class Tally(layers.Layer):
    def build(self, shape):
        self.total = self.add_weight((), "zeros", trainable=False, name="total")

    def call(self, x):
        self.total.assign_add(ops.sum(x))
        return x


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = ops.mean((self(data[0]) - data[1]) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def own_step():
    model = OwnStep([layers.Dense(2)])
    model.compile("sgd")
    return model


def spread(y, y_pred):
    return ops.std(y - y_pred)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: mlp(layers.BatchNormalization(name="norm")), ["(norm)", "synchronized=True"]),
        (lambda: mlp(Centre(name="centre")), ["'centre'", "each example alone"]),
        (lambda: mlp(Noise(name="noise")), ["'noise'", "keras.random"]),
        (lambda: mlp(Tally(name="tally")), ["tally/total"]),
        (lambda: mlp(loss=keras.losses.Dice()), ["Dice", "couples"]),
        (lambda: mlp(metrics=[spread]), ["metric 'spread'"]),
        (own_step, ["OwnStep", "train_step", "compute_loss"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_names_the_cause_and_the_remedy(build, words):
    result = verify(build)
    assert not result.ok
    (cause,) = result.causes
    assert all(word in cause for word in words), cause
    assert cause in str(result)


def test_names_gradient_dtype():
    result = verify(mlp, strategy=tfmgpu.MirroredStrategy(2, gradient_dtype="bfloat16"))
    assert not result.ok
    assert "gradient_dtype='bfloat16'" in str(result)


def test_periodic_averaging_reports_losses_above_frequency_1():
    result = verify(mlp, strategy=tfmgpu.PeriodicAveragingStrategy(2, averaging_frequency=3))
    assert result.ok
    assert result.max_difference > 1e-4
    assert "averaging_frequency=3" in str(result)
    assert "Held-out loss" in str(result)
    for losses in result.losses.values():
        assert losses["strategy"] != losses["one_device"]
        assert losses["strategy"] == pytest.approx(losses["one_device"], rel=0.2)
    exact = verify(mlp, strategy=tfmgpu.PeriodicAveragingStrategy(2, averaging_frequency=1))
    assert exact.ok
    assert not exact.losses


def test_training_that_is_not_finite_fails():
    result = verify(mlp, X, Y * float("nan"), steps=1)
    assert not result.ok
    assert result.as_dict()["max_difference"] is None


def test_mistakes_are_named():
    model = mlp()
    with pytest.raises(tfmgpu.Error, match="must be a function"):
        verify(model)
    with pytest.raises(tfmgpu.Error, match="a new model"):
        verify(lambda: model, steps=1)
    with pytest.raises(tfmgpu.Error, match="compiled"):
        verify(keras.Sequential)
    with pytest.raises(tfmgpu.Error, match="cannot use this data"):
        verify(mlp, X, Y[1:])
    with pytest.raises(tfmgpu.Error, match="empty"):
        verify(mlp, tf.data.Dataset.from_tensors((X, Y)).take(0))
