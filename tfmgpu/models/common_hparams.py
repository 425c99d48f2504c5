"""The hparams that every model trains with, and checks of their values."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from tfmgpu import registry
from tfmgpu.errors import Error, require_int, unknown_name
from tfmgpu.hparams import HParams

PRECISIONS = ("auto", "float32", "bfloat16", "float16")

Table = dict[str, tuple[Any, str]]

TEXT: Table = {
    "batch_size": (2048, "Tokens a device takes at a time, padding included."),
    "global_batch_size": (0, "Tokens a step, whatever the devices; 0 is batch_size x devices."),
    "max_length": (256, "Training drops pairs with more tokens on a side; 0 is batch_size."),
    "label_smoothing": (0.1, "Probability that the target spreads over the wrong tokens."),
}
SERIES: Table = {
    "batch_size": (32, "Windows a device takes at a time."),
    # 16 bits keep two or three digits of a price, and a day's change is in the next.
    "precision": ("float32", "float32, auto, bfloat16 or float16. Weights stay float32."),
}
_COMMON: Table = {
    "batch_size": (32, "Examples a device takes at a time."),
    "global_batch_size": (0, "Examples a step, whatever the devices; 0 is batch_size x devices."),
    "precision": ("auto", "auto, float32, bfloat16 or float16. Weights stay float32."),
    "optimizer": ("adam", "adam, sgd, rmsprop or adafactor."),
    "optimizer_adam_beta1": (0.9, "Decay of Adam's mean of gradients."),
    "optimizer_adam_beta2": (0.997, "Decay of Adam's mean of squared gradients."),
    "optimizer_adam_epsilon": (1e-9, "Added to the divisor of Adam's update."),
    "clip_grad_norm": (0.0, "Largest global norm of the gradient; 0 is no clipping."),
    "weight_decay": (0.0, "Share of each weight removed a step, times the learning rate."),
    "learning_rate_schedule": ("constant*linear_warmup", "Factors whose product is the rate."),
    "learning_rate_constant": (1e-3, "The schedule's factor `constant`."),
    "learning_rate_warmup_steps": (0, "Steps over which the rate rises, before any decay."),
}


class Recipe(NamedTuple):
    """How to train a model on some data, where the user does not say.

    Attributes:
        hparams_set: The set to use; "" is the model's default.
        overrides: Changes to that set.
        epochs: How long to train, but for no fewer steps than `min_steps`.
        patience: The default of --patience.
        epochs_per_evaluation: Gives the default of --eval_every.
        reason: What about the data decided, such as "800 images".
    """

    hparams_set: str
    overrides: dict[str, Any]
    epochs: float
    min_steps: int
    patience: int | None = None
    epochs_per_evaluation: float | None = None
    reason: str = "this data"

    def steps(self, steps_per_epoch: float) -> int:
        """Return the step to stop at."""
        return max(self.min_steps, 100 * math.ceil(self.epochs * steps_per_epoch / 100))

    def intervals(self, steps_per_epoch: float) -> dict[str, int]:
        """Return the flags --patience and --eval_every, where the recipe has a wish."""
        steps = math.ceil((self.epochs_per_evaluation or 0) * steps_per_epoch)
        wishes = {"patience": self.patience, "eval_every": steps}
        return {flag: value for flag, value in wishes.items() if value}


def declare(hparams: HParams, table: Table) -> HParams:
    """Add each `name: (value, description)` that `hparams` lacks."""
    for name, (value, description) in table.items():
        if name not in hparams:
            hparams.add_hparam(name, value, description)
    return hparams


def add_common(hparams: HParams) -> HParams:
    """Complete a set, so that users need only write what their model adds or changes."""
    table = dict(_COMMON)
    if "learning_rate" in hparams:  # A set that names its rate so must not get ours instead.
        del table["learning_rate_constant"]
    return declare(hparams, table)


@registry.register_hparams
def basic() -> HParams:
    """What every model of text trains with; a start for your own sets."""
    return add_common(declare(HParams(), TEXT))


@registry.register_hparams
def basic_series() -> HParams:
    """What every model of a series trains with; a start for your own sets."""
    return add_common(declare(HParams(), SERIES))


def check_common(hparams: HParams) -> None:
    """Refuse values that no model can train with."""
    require_int("The hparam batch_size", hparams.batch_size)
    require_ints(hparams, ("global_batch_size", "learning_rate_warmup_steps"), 0)
    require_range(hparams, ("optimizer_adam_beta1", "optimizer_adam_beta2"), 1)
    rate = "learning_rate_constant" if "learning_rate_constant" in hparams else "learning_rate"
    require_range(hparams, (rate, "optimizer_adam_epsilon", "clip_grad_norm", "weight_decay"))
    if hparams.precision not in PRECISIONS:
        raise unknown_name("precision", hparams.precision, PRECISIONS)


def require_names(hparams: HParams, names: Iterable[str], own_set: str) -> None:
    """Refuse a set that was made for another model."""
    for name in names:
        if name not in hparams:
            raise Error(
                f"These hparams lack {name}, which the model needs. Use a set built on "
                f"{own_set}, or choose the set's own model with --model."
            )


def require_ints(hparams: HParams, names: Iterable[str], minimum: int) -> None:
    """Refuse any of `names` that is not a whole number from `minimum` up."""
    for name in names:
        require_int(f"The hparam {name}", getattr(hparams, name), minimum)


def require_range(hparams: HParams, names: Iterable[str], below: float = math.inf) -> None:
    """Refuse any of `names` that is negative, or not under `below`."""
    for name in names:
        value = getattr(hparams, name)
        if not 0 <= value < below:
            bound = "finite" if below == math.inf else f"below {below}"
            raise Error(f"The hparam {name} must be at least 0 and {bound}, got {value}.")
