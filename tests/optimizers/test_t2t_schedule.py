import pytest

import tfmgpu
from tfmgpu.models.build import make_schedule


@pytest.mark.parametrize(
    ("name", "step", "rate"),
    [
        ("transformer_base", 100, 1.2353e-5),  # tensor2tensor's own three figures.
        ("transformer_base", 8000, 9.8821e-4),
        ("transformer_base", 100_000, 2.7951e-4),
        ("transformer_bench", 200, 0.75e-3),
        ("transformer_bench", 400, 1.5e-3),
        ("transformer_bench", 1600, 0.75e-3),
        ("basic", 0, 1e-3),
    ],
)
def test_rates(name, step, rate):
    schedule = make_schedule(tfmgpu.registry.hparams(name))
    schedule = type(schedule).from_config(schedule.get_config())
    assert float(schedule(step)) == pytest.approx(rate, rel=1e-4)


def test_an_unknown_factor_gets_the_nearest():
    hparams = tfmgpu.registry.hparams("basic").parse("learning_rate_schedule=constant*rsqrt_decy")
    with pytest.raises(tfmgpu.Error, match="Did you mean rsqrt_decay"):
        make_schedule(hparams)
