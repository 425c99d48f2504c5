"""Dev accuracy during training, fine-tuning, and the export of a classifier."""

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tfmgpu.data.images.depth import RANGE
from tfmgpu.data.images.problem import ImageProblem
from tfmgpu.errors import Error
from tfmgpu.log import log
from tfmgpu.tasks.images import serving
from tfmgpu.tasks.images.run import ImageRun
from tfmgpu.training.folder import RunFolder
from tfmgpu.training.plugin import TrainerPlugin
from tfmgpu.training.run_model import new_model, typed_spec

_MOST_CLASSES_IN_A_REPORT = 200


class ImagePlugin(TrainerPlugin[ImageRun, ImageProblem]):
    def dev_scores(self, problem: ImageProblem, data_dir: Path) -> dict[str, float]:
        means, self._dev_pairs = self.run.score_batches(self.dev_batches(problem, data_dir))
        return means

    def dev_samples(self, problem: ImageProblem, data_dir: Path) -> dict[str, Any]:
        if self.run.spec.num_classes > _MOST_CLASSES_IN_A_REPORT:
            return {}
        confusion = self.run.confusion(self._dev_pairs)
        return {"classes": self.run.spec.classes, "confusion": confusion.tolist()}

    def serving_function(self) -> tf.types.experimental.PolymorphicFunction:
        spec, assets = self.run.spec, self.run.config.assets
        takes_files = not assets.get("own_reader")
        return serving.function(
            self.run.model, spec.shape, spec.classes, takes_files, assets.get(RANGE)
        )

    @classmethod
    def inherit_encoding(cls, origin: RunFolder, problem: ImageProblem) -> None:
        config = origin.read_config()
        problem.inherit(typed_spec(config).shape, config.assets.get(RANGE))

    def start_from(self, origin: RunFolder) -> None:
        config = origin.read_config()
        with tf.device("CPU:0"):
            theirs = new_model(config)
            origin.read_model(theirs)
        kept = [theirs.weights, self.run.model.weights]
        if config.spec["classes"] != self.run.spec.classes:
            log.info("The classes differ from those of --init_from, so the last layer is new.")
            kept = [_all_but_the_last_layer(model) for model in (theirs, self.run.model)]
        if [weight.shape for weight in kept[0]] != [weight.shape for weight in kept[1]]:
            raise Error(
                f"The weights of --init_from, made for images of {config.spec['height']}x"
                f"{config.spec['width']}, do not fit this model. Leave image_size as it was there."
            )
        for source, target in zip(*kept, strict=True):
            target.assign(source.numpy())


def _all_but_the_last_layer(model: keras.Model) -> list[keras.Variable]:
    last = model
    while inner := [layer for layer in getattr(last, "layers", ()) if layer.weights]:
        last = inner[-1]
    new = set(map(id, last.weights))
    return [weight for weight in model.weights if id(weight) not in new]
