"""A plain Keras model. It knows nothing of devices, losses or decoding."""

import keras
from keras import layers

import tfmgpu


@tfmgpu.register_model
def small_gru(spec, hparams):
    """A GRU encoder and decoder."""
    inputs = keras.Input([None], dtype="int32", name="inputs")
    decoder_inputs = keras.Input([None], dtype="int32", name="decoder_inputs")
    size = hparams.hidden_size
    source = layers.Embedding(spec.input_vocab_size, size, mask_zero=True)(inputs)
    target = layers.Embedding(spec.target_vocab_size, size)(decoder_inputs)
    summary = layers.GRU(size)(source)
    decoded = layers.GRU(size, return_sequences=True)(target, initial_state=summary)
    logits = layers.Dense(spec.target_vocab_size)(decoded)
    return keras.Model({"inputs": inputs, "decoder_inputs": decoder_inputs}, logits)


@tfmgpu.register_hparams("small_gru")  # A set with the model's name is its default.
def small_gru_hparams():
    """What small_gru adds to the common hparams, or changes in them."""
    return tfmgpu.HParams(hidden_size=64, batch_size=256, learning_rate_constant=0.01)
