"""Training models that predict tokens."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfmgpu import registry
from tfmgpu.data import EOS_ID, TextSpec
from tfmgpu.errors import Error
from tfmgpu.files import PathLike
from tfmgpu.hparams import HParams
from tfmgpu.log import log
from tfmgpu.models import common_hparams, kernels
from tfmgpu.models.common_hparams import Recipe
from tfmgpu.models.losses import TokenAccuracy, TokenLoss
from tfmgpu.models.objectives.base import Course, Objective


class TextObjective(Objective):
    spec_type = TextSpec
    basic_set = "basic"
    unit = "tokens"
    hparams = common_hparams.TEXT

    def complete_hparams(self, name: str, hparams: HParams) -> None:
        super().complete_hparams(name, hparams)
        accepts = getattr(registry.model(name), "accepts_packed_rows", False)
        if hparams.get("pack_sequences") and not accepts:
            log.info("The model %s has not asked for packed rows, so it gets padded ones.", name)
            hparams.pack_sequences = False

    def check_hparams(self, hparams: HParams) -> None:
        super().check_hparams(hparams)
        common_hparams.require_ints(hparams, ["max_length"], 0)
        common_hparams.require_range(hparams, ["label_smoothing"], 1)

    def recipe(self, name: str, problem: Any, data_dir: PathLike) -> Recipe:
        suggest = getattr(registry.model(name), "suggest_recipe", None)
        if suggest is None:
            return Recipe("", {}, epochs=20, min_steps=1000)
        tokens = problem.summary(data_dir)["splits"]["train"]["target_tokens"]
        recipe = suggest(tokens)
        return recipe._replace(
            overrides=recipe.overrides | _without_outliers(problem, data_dir),
            reason=f"{tokens:,} target tokens",
        )

    def try_out(self, name: str, model: keras.Model, spec: TextSpec) -> None:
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

    def compiles_whole_step(self, hparams: HParams, precision: str, on_gpu: bool) -> bool:
        return kernels.compiles_whole_step(precision, on_gpu, hparams.get("pack_sequences", False))

    def announce(self, hparams: HParams, course: Course) -> None:
        if "learning_rate" in hparams and "learning_rate_constant" in hparams:
            log.warning("The hparam learning_rate has no effect here. Set learning_rate_constant.")

    def loss(self, hparams: HParams) -> keras.Loss:
        return TokenLoss(hparams.label_smoothing)

    def metrics(self) -> list[keras.Metric]:
        return [TokenAccuracy()]


def _without_outliers(problem: Any, data_dir: PathLike) -> dict[str, int]:
    """Keep a few long pairs from widening every packed row, as attention costs its square."""
    for length in (64, 128):
        if (share := problem.share_longer_than(length, data_dir)) <= 0.002:
            return {"max_length": length} if share else {}
    return {}


OBJECTIVE = TextObjective()
