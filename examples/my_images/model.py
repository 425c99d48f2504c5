"""A plain Keras model. It knows nothing of devices, losses or files."""

import keras
from keras import layers

import tfmgpu


@tfmgpu.register_model
def small_cnn(spec, hparams):
    """Two convolutions and a linear layer."""
    return keras.Sequential(
        [
            keras.Input(spec.shape),
            layers.Conv2D(hparams.filters, 5, strides=2, activation="relu"),
            layers.Conv2D(2 * hparams.filters, 5, strides=2, activation="relu"),
            layers.GlobalMaxPooling2D(),
            layers.Dense(spec.num_classes),  # Logits, so no softmax.
        ]
    )


@tfmgpu.register_hparams("small_cnn")  # A set with the model's name is its default.
def small_cnn_hparams():
    """What small_cnn adds to the common hparams, or changes in them."""
    return tfmgpu.HParams(
        filters=8, batch_size=16, learning_rate=0.01, learning_rate_warmup_steps=10
    )
