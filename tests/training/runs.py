"""A toy corpus, and the flags of a run on it that takes seconds."""

import random

import keras
import numpy as np

from tfmgpu.training.folder import RunFolder

WORDS = {"one": "uno", "two": "due", "three": "tre", "cat": "gatto", "dog": "cane", "city": "città"}
TINY = (
    "hidden_size=32,filter_size=32,num_hidden_layers=1,num_heads=2,batch_size=128,"
    "precision=float32,learning_rate_constant=0.01,learning_rate_warmup_steps=20"
)


def write_corpus(folder, name, count, seed=0):
    rng = random.Random(seed)
    sentences = [rng.sample(list(WORDS), rng.randint(2, 4)) for _ in range(count)]
    paths = [folder / f"{name}.en", folder / f"{name}.it"]
    for path, spell in zip(paths, (str, WORDS.get), strict=True):
        path.write_text("".join(" ".join(map(spell, s)) + "\n" for s in sentences), "utf-8")
    return paths


def toy_flags(folder, **changes):
    return {
        "problem": "translate",
        "train": write_corpus(folder, "train", 600),
        "dev": write_corpus(folder, "dev", 20, seed=1),
        "vocab_type": "token",
        "hparams_set": "transformer_bench",
        "hparams": TINY,
        "cpu_devices": 1,
        "output_dir": folder / "run",
        **changes,
    }


def command(name, flags):
    words = [name]
    for flag, value in flags.items():
        words += (
            [f"--{flag}", *map(str, value)] if isinstance(value, list) else [f"--{flag}={value}"]
        )
    return words


def lines(run, split):
    return [line for line in run.metrics if line["split"] == split]


def assert_same_ending(first_dir, second_dir, tolerance=0):
    one, other = (RunFolder(path).checkpoints.latest() for path in (first_dir, second_dir))
    assert one.state.step == other.state.step
    for group in ("model", "optimizer"):
        for name, array in one.groups[group].items():
            if array.dtype.kind == "f" or not tolerance:
                np.testing.assert_allclose(other.groups[group][name], array, rtol=0, atol=tolerance)


class AfterStep(keras.callbacks.Callback):
    """Calls `action(model, step)` after each step."""

    def __init__(self, action):
        self.action, self.epoch = action, 0

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        self.action(self.model, self.epoch * self.params["steps"] + batch + 1)
