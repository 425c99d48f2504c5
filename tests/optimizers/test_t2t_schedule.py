import keras
import numpy as np
import pytest
import tensorflow as tf

import tfmgpu
from tfmgpu.models.build import prepare_hparams as settle_hparams
from tfmgpu.models.objective import TrainingLength as Course
from tfmgpu.models.objective import objective_for
from tfmgpu.optimizers.t2t_schedule import FactorSchedule

TEXT = objective_for("text")
LINEAR = "learning_rate_schedule=constant*linear_decay"
EXP = "learning_rate_schedule=constant*exp_decay,learning_rate_decay_rate=0.5"


def settled(name, changes=""):
    hparams = TEXT.add_common(tfmgpu.registry.hparams(name)).parse(changes)
    model = {"t": "transformer", "l": "lstm_seq2seq"}.get(name[0])
    settle_hparams(model, "text", hparams) if model else TEXT.check_hparams(hparams)
    return hparams


@pytest.mark.parametrize(
    ("name", "changes", "step", "rate"),
    [
        ("transformer_base", "", 100, 1.2353e-5),  # tensor2tensor's own three figures.
        ("transformer_base", "", 8000, 9.8821e-4),
        ("transformer_base", "", 100_000, 2.7951e-4),
        ("transformer_base_v2", "", 99, 1.2353e-5),  # The same curve, counted from 1.
        ("transformer_base_v2", "", 99_999, 2.7951e-4),
        ("transformer_base_single_gpu", "", 40_000, 5e-4),
        ("transformer_bench", "", 200, 0.75e-3),
        ("transformer_bench", "", 400, 1.5e-3),
        ("transformer_bench", "", 1600, 0.75e-3),
        ("basic", "", 0, 1e-3),
        ("basic", LINEAR, 0, 1e-3),
        ("basic", LINEAR, 19_000, 2e-4),
        ("basic", f"{LINEAR},learning_rate_decay_steps=2000", 19_000, 5e-4),
        ("basic", LINEAR, 30_000, 0),
        ("basic", f"{EXP},learning_rate_warmup_steps=100", 50, 1e-3),
        ("basic", f"{EXP},learning_rate_warmup_steps=100", 10_100, 2.5e-4),
        ("lstm_seq2seq", "", 0, 2e-6),
        ("lstm_seq2seq", "", 50, 2e-5),
        ("lstm_seq2seq", "", 5000, 2e-4),
        ("lstm_seq2seq", "optimizer=sgd", 5000, 0.1),
        ("lstm_seq2seq", "learning_rate_schedule=constant", 0, 1.0),
    ],
)
def test_rates(name, changes, step, rate):
    schedule = FactorSchedule.from_hparams(settled(name, changes), 20_000)
    schedule = type(schedule).from_config(schedule.get_config())
    assert float(schedule(step)) == pytest.approx(rate, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("basic", "learning_rate_schedule=constant*rsqrt_decy", "Did you mean rsqrt_decay"),
        ("basic", "learning_rate_schedule=legacy", "needs the hparam learning_rate"),
        ("basic", "learning_rate_schedule=rsqrt_hidden_size", "needs the hparam hidden_size"),
        ("basic", f"{LINEAR},learning_rate_decay_steps=0", "at least 1"),
        ("lstm_seq2seq", "learning_rate_decay_scheme=sqrt", "noam, none"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(name, changes, message):
    with pytest.raises(tfmgpu.Error, match=message):
        settled(name, changes)


@pytest.mark.parametrize("name", ["transformer_base", "transformer_base_v1", "lstm_attention"])
def test_a_name_that_the_schedule_does_not_read_gets_a_line(name, caplog):
    TEXT.announce(settled(name), Course())
    assert not caplog.text
    TEXT.announce(settled(name, "learning_rate_decay_rate=0.9"), Course())
    assert "learning_rate_decay_rate has no effect" in caplog.text


def test_multistep_updates_once_with_the_mean_and_divides_the_step():
    changes = "optimizer=sgd,optimizer_multistep_accumulate_steps=2,learning_rate_constant=1,"
    changes += "learning_rate_schedule=constant*linear_warmup,learning_rate_warmup_steps=4"
    optimizer, weight = TEXT.optimizer(settled("basic", changes), Course()), keras.Variable(0.0)
    seen = []
    for gradient in (1.0, 3.0, 5.0, 7.0):
        optimizer.apply([tf.constant(gradient)], [weight])
        seen.append(weight.numpy())
    np.testing.assert_allclose(seen, [0, -2 / 8, -2 / 8, -2 / 8 - 6 * 3 / 8])  # Rates: s / 2 / 4.
