"""A task of your own: fitting a number to a number.

tfmgpu train --usr_dir=examples/my_task --problem=straight_line --output_dir=runs/line
echo 0.5 | tfmgpu predict --usr_dir=examples/my_task --output_dir=runs/line
"""

import dataclasses

import keras
import numpy as np
import tensorflow as tf

import tfmgpu
from tfmgpu import tasks

EXAMPLES = 64


@dataclasses.dataclass
class NumberSpec:
    features: int


@tfmgpu.register_problem
class StraightLine(tfmgpu.Problem):
    """y = 2x + 1, computed as it is needed."""

    kind = "numbers"
    default_model = "one_neuron"

    def generate_data(self, data_dir, tmp_dir=None):
        return self.summary(data_dir)

    def summary(self, data_dir):
        splits = {split: {"examples": EXAMPLES} for split in ("train", "eval")}
        return {"data_id": "2x+1", "splits": splits}

    def has_split(self, split, data_dir):
        return split in self.summary(data_dir)["splits"]

    def spec(self, data_dir):
        return NumberSpec(features=1)

    def dataset(
        self, split, data_dir, hparams, *, num_replicas=1, start_step=0, seed=0, share=range
    ):
        def batch(x):
            return x, 2 * x + 1, tf.ones_like(x[:, 0])

        if split != "train":
            return tf.data.Dataset.from_tensors(tf.linspace([-1.0], [1.0], EXAMPLES)).map(batch)
        size = hparams.global_batch_size or hparams.batch_size * num_replicas
        rows = share(size)

        def draw(step):
            x = tf.random.stateless_uniform([size, 1], [seed, step], -1, 1)
            return batch(x[rows.start : rows.stop])

        return tf.data.Dataset.counter(start_step).map(draw)

    def steps_per_epoch(self, data_dir, hparams, *, num_replicas=1):
        return EXAMPLES / (hparams.global_batch_size or hparams.batch_size * num_replicas)

    def count(self, batch):
        return {"examples": tf.shape(batch[0], tf.int64)[0]}


@tfmgpu.register_model
def one_neuron(spec, hparams):
    """A weight for each feature, and a bias."""
    return keras.Sequential([keras.Input([spec.features]), keras.layers.Dense(1)])


one_neuron.kind = "numbers"


@tfmgpu.register_hparams
def basic_numbers():
    """Plain gradient descent."""
    return tfmgpu.HParams(optimizer="sgd", learning_rate_constant=0.5, precision="float32")


class NumberObjective(tasks.Objective):
    spec_type = NumberSpec
    basic_set = "basic_numbers"

    def recipe(self, name, problem, data_dir):
        return tasks.Recipe("", {}, epochs=1, min_steps=100)

    def try_out(self, name, model, spec):
        model(tf.zeros([2, spec.features]))

    def loss(self, hparams):
        return keras.losses.MeanSquaredError()

    def metrics(self):
        return [keras.metrics.MeanAbsoluteError("error")]


class NumberRun(tasks.Run):
    def predict(self, inputs):
        x = np.array(inputs, "float32").reshape(-1, 1)
        return self.model.predict_on_batch(x)[:, 0].tolist()

    def evaluate(self, test=None):
        if test is not None:
            raise tfmgpu.Error("This run is scored on its dev split only. Leave --test out.")
        return self.weighted_means(self.batches(*self.held_out()))

    def example_batch(self):
        return tf.zeros([2, 1]), tf.zeros([2, 1]), tf.ones([2])


class NumberPlugin(tasks.TrainerPlugin):
    def dev_samples(self, problem, data_dir):
        x = [-1, 0, 1]
        return {"points": list(zip(x, self.run.predict(x), strict=True))}


class NumberReporter(tasks.Reporter):
    score = tasks.Score("error", "mean error")

    def sections(self, samples):
        rows = [(x, f"{y:.2f}") for x, y in samples["points"]]
        yield tasks.Section.table("The fitted line", ["x", "y"], rows)


@tfmgpu.register_task("numbers")
class NumberTask(tfmgpu.Task):
    def objective(self):
        return NumberObjective()

    def run_class(self):
        return NumberRun

    def plugin_class(self):
        return NumberPlugin

    def reporter(self):
        return NumberReporter()
