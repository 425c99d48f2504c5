"""From a registered name to a compiled Keras model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfmgpu import optimizers, registry
from tfmgpu.data import EOS_ID, Problem, TextSpec
from tfmgpu.devices import best_precision, training_devices
from tfmgpu.distribute import StepHints
from tfmgpu.errors import Error, unknown_name
from tfmgpu.files import PathLike
from tfmgpu.hparams import HParams
from tfmgpu.log import log
from tfmgpu.models import common_hparams, kernels
from tfmgpu.models.losses import TokenAccuracy, TokenLoss
from tfmgpu.optimizers.t2t_schedule import FactorSchedule

_OPTIMIZERS = {
    "adam": optimizers.Adam,
    "sgd": keras.optimizers.SGD,
    "rmsprop": keras.optimizers.RMSprop,
    "adafactor": keras.optimizers.Adafactor,
}


def build_model(
    name: str, problem: Problem | str, hparams: HParams, data_dir: PathLike
) -> keras.Model:
    """Build and compile the model registered as `name`, in the current strategy's scope.

    `hparams` is completed in place with the common hparams that it lacks, and
    `pack_sequences` is switched off for a model that has not asked for packed rows.
    """
    source = registry.problem(problem) if isinstance(problem, str) else problem
    complete_hparams(name, hparams)
    check_hparams(name, hparams)
    if "learning_rate" in hparams and "learning_rate_constant" in hparams:
        log.warning("The hparam learning_rate has no effect here. Set learning_rate_constant.")
    model = make_model(name, source.spec(data_dir), hparams)
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    accumulates = hparams.global_batch_size > hparams.batch_size * replicas
    compile_model(
        model, hparams, source.rows_per_device(data_dir, hparams) if accumulates else None
    )
    return model


def complete_hparams(name: str, hparams: HParams) -> None:
    """Make `hparams` say all that the model `name` will be trained with."""
    common_hparams.add_common(hparams)
    if hparams.get("pack_sequences") and not getattr(
        registry.model(name), "accepts_packed_rows", 0
    ):
        log.info("The model %s has not asked for packed rows, so it gets padded ones.", name)
        hparams.pack_sequences = False


def check_hparams(name: str, hparams: HParams) -> None:
    """Refuse bad values, without touching data or devices."""
    common_hparams.check_common(hparams)
    if hparams.optimizer.lower() not in _OPTIMIZERS:
        raise unknown_name("optimizer", hparams.optimizer, _OPTIMIZERS)
    make_schedule(hparams)
    if check := getattr(registry.model(name), "check_hparams", None):
        check(hparams)


def resolve_precision(hparams: HParams) -> str:
    """Return the precision that a model made here and now computes in."""
    return best_precision(_devices()) if hparams.precision == "auto" else hparams.precision


def make_model(name: str, spec: TextSpec, hparams: HParams) -> keras.Model:
    """Return the model with its weights made, as its author left it: usually not compiled."""
    factory = registry.model(name)
    with _dtype_policy(resolve_precision(hparams)):
        model = factory(spec, hparams)
        if not isinstance(model, keras.Model):
            raise Error(f"The model {name} returned {model!r}. Make it return a keras.Model.")
        if not type(model).__module__.startswith("tfmgpu."):
            _try_out(name, model, spec)
    return model


def compile_model(model: keras.Model, hparams: HParams, rows_per_pass: int | None = None) -> None:
    """Give the model the optimizer and loss that `hparams` describe, unless it has its own."""
    whole_step = kernels.compiles_whole_step(
        resolve_precision(hparams),
        on_gpu="GPU" in _devices()[0].upper(),
        fixed_shapes=hparams.get("pack_sequences", False),
    )
    model.step_hints = StepHints(
        jit_compile=whole_step, rows_per_pass=rows_per_pass, report_gradient_norm=True
    )
    if not model.compiled:
        model.compile(
            _make_optimizer(hparams),
            TokenLoss(hparams.label_smoothing),
            weighted_metrics=[TokenAccuracy()],
            jit_compile=whole_step and not tf.distribute.has_strategy(),
        )


def make_schedule(hparams: HParams) -> FactorSchedule:
    """Return the learning rate as a function of the step."""
    return FactorSchedule(
        hparams.learning_rate_schedule,
        hparams.get("learning_rate_constant", hparams.get("learning_rate")),
        hparams.learning_rate_warmup_steps,
        hparams.get("hidden_size", 0),
    )


def _make_optimizer(hparams: HParams) -> keras.Optimizer:
    name = hparams.optimizer.lower()
    settings: dict[str, Any] = {
        "global_clipnorm": hparams.clip_grad_norm or None,
        "weight_decay": hparams.weight_decay or None,
    }
    if name == "adam":
        settings["beta_1"] = hparams.optimizer_adam_beta1
        settings["beta_2"] = hparams.optimizer_adam_beta2
        settings["epsilon"] = hparams.optimizer_adam_epsilon
    return _OPTIMIZERS[name](make_schedule(hparams), **settings)


def _devices() -> list[str]:
    if tf.distribute.has_strategy():
        return list(tf.distribute.get_strategy().extended.worker_devices)
    return training_devices()[:1]


@contextlib.contextmanager
def _dtype_policy(precision: str) -> Iterator[None]:
    """Layers take the global policy when they are made, so it is borrowed for that long."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def _try_out(name: str, model: keras.Model, spec: TextSpec) -> None:
    """Build a user's model on a tiny batch, and refuse outputs that would train wrongly."""
    batch = {"inputs": tf.fill([2, 3], EOS_ID), "decoder_inputs": tf.fill([2, 4], EOS_ID)}
    outputs = model(batch, training=False)
    found = getattr(outputs, "shape", type(outputs).__name__)
    if found != (2, 4, spec.target_vocab_size):
        raise Error(
            f"The model {name} must return logits of shape [rows, target length, "
            f"spec.target_vocab_size], here (2, 4, {spec.target_vocab_size}); got {found}."
        )
    values = np.asarray(outputs, np.float32)
    if values.min() >= 0 and np.allclose(values.sum(-1), 1, atol=0.02):
        raise Error(f"The model {name} returns probabilities, not logits. Remove its softmax.")
