"""The schedule for linear scaling."""

import keras
import pytest

import tfmgpu
from tfmgpu.optimizers import LinearScalingWarmup


def test_rises_to_the_scaled_rate():
    schedule = LinearScalingWarmup(0.1, scale=4, warmup_steps=6)
    assert [float(schedule(step)) for step in (0, 2, 6, 99)] == pytest.approx([0.1, 0.2, 0.4, 0.4])
    assert float(LinearScalingWarmup(0.1, scale=4)(0)) == pytest.approx(0.4)


def test_wraps_a_schedule_and_survives_saving():
    halving = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    optimizer = keras.optimizers.SGD(LinearScalingWarmup(halving, 3, warmup_steps=4))
    restored = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    restored.iterations.assign(2)
    assert float(restored.learning_rate) == pytest.approx(0.25 * 2)


@pytest.mark.parametrize("option", [{"scale": 0}, {"warmup_steps": -1}])
def test_bad_options_are_named(option):
    with pytest.raises(tfmgpu.Error, match=next(iter(option))):
        LinearScalingWarmup(0.1, **{"scale": 2} | option)
