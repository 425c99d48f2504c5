"""`cnn_lstm` and `resnet` in tfmgpu, beside the same models under stock `fit` and Keras's loaders.

    python benchmarks/small_models.py --series ETTh1.csv.gz --images cifar10/train

The peer has Keras's own layers and optimizer. A third candidate, our own model and batches under
stock `fit`, shows how much of the gain comes from those two.
"""

import argparse
import tempfile

import keras
import pandas as pd
import tensorflow as tf
from rounds import print_speeds, rate, take_turns

import tfmgpu


def series_loader(path, spec, hparams):
    table = pd.read_csv(path, index_col=0)
    values = ((table - table.mean()) / table.std()).to_numpy("float32")
    windows = keras.utils.timeseries_dataset_from_array(
        values, None, spec.window + spec.horizon, batch_size=hparams.batch_size, shuffle=True
    )
    return windows.map(lambda rows: (rows[:, : spec.window], rows[:, spec.window :]))


def image_loader(folder, spec, hparams):
    images = keras.utils.image_dataset_from_directory(
        folder, image_size=spec.shape[:2], batch_size=hparams.batch_size, verbose=False
    )
    area = hparams.random_erase**2
    augment = keras.layers.Pipeline(
        [
            keras.layers.Rescaling(1 / 255),
            keras.layers.RandomFlip("horizontal"),
            keras.layers.RandomTranslation(*[hparams.random_shift] * 2, interpolation="nearest"),
            keras.layers.RandomErasing(scale=(area, area), fill_value=0.5, value_range=(0, 1)),
        ]
    )
    return images.map(lambda x, y: (augment(x), y), num_parallel_calls=tf.data.AUTOTUNE)


def as_stock(model, kind):
    """Return the compiled model with Keras's own batch normalization and optimizer."""

    def stock_layer(layer):
        if isinstance(layer, keras.layers.BatchNormalization):
            return keras.layers.BatchNormalization(dtype=layer.dtype_policy)
        return layer

    optimizer = getattr(keras.optimizers, type(model.optimizer).__name__)
    optimizer, loss, metrics = optimizer.from_config(model.optimizer.get_config()), model.loss, None
    if kind == "images":
        model, metrics = keras.models.clone_model(model, clone_function=stock_layer), ["accuracy"]
    model.compile(optimizer, loss, metrics=metrics)
    return model


def compare(name, problem, loader, source, steps, rounds):
    hparams = tfmgpu.registry.hparams(name)
    with tempfile.TemporaryDirectory() as folder:
        problem.generate_data(folder)
        with tfmgpu.MirroredStrategy().scope():
            ours = tfmgpu.build_model(name, problem, hparams, folder)
            batches = problem.dataset("train", folder, hparams)
        unwrapped, stock = (tfmgpu.build_model(name, problem, hparams, folder) for _ in range(2))
        stock = as_stock(stock, problem.kind)
        loaded = loader(source, problem.spec(folder), hparams).repeat().prefetch(tf.data.AUTOTUNE)

        def fit(model, data):
            return rate(
                steps * hparams.batch_size,
                lambda: model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0),
            )

        candidates = {
            "tfmgpu": fit(ours, batches),
            "Stock Keras": fit(stock, loaded),
            "Our model and batches, stock fit": fit(unwrapped, batches),
        }
        print_speeds(f"`{name}`, examples a second", take_turns(candidates, rounds))


def main(series, images, rounds):
    tfmgpu.configure_devices(cpu_devices=1)
    if series:
        columns = list(pd.read_csv(series, index_col=0, nrows=0))
        problem = tfmgpu.registry.problem("forecast")
        problem = problem.configure(train=[series], target=columns, window=512, horizon=96)
        compare("cnn_lstm", problem, series_loader, series, 250, rounds)
    if images:
        problem = tfmgpu.registry.problem("classify_images").configure(train=[images])
        compare("resnet", problem, image_loader, images, 60, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--series", help="a CSV file: a column of dates, then numbers")
    parser.add_argument("--images", help="a folder of class folders")
    parser.add_argument("--rounds", type=int, default=5)
    main(**vars(parser.parse_args()))
