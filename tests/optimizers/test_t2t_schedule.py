import pytest

import tfmgpu
from tfmgpu.optimizers.t2t_schedule import FactorSchedule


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
    schedule = FactorSchedule.from_hparams(tfmgpu.registry.hparams(name), 1)
    schedule = type(schedule).from_config(schedule.get_config())
    assert float(schedule(step)) == pytest.approx(rate, rel=1e-4)


def test_an_unknown_factor_gets_the_nearest():
    hparams = tfmgpu.registry.hparams("basic").parse("learning_rate_schedule=constant*rsqrt_decy")
    with pytest.raises(tfmgpu.Error, match="Did you mean rsqrt_decay"):
        FactorSchedule.from_hparams(hparams, 1)
