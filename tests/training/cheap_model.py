"""A model of text that is traced in a moment, for tests that are about the trainer."""

import keras
import tensorflow as tf

import tfmgpu


@tfmgpu.register_hparams
def cheap():
    hparams = tfmgpu.registry.hparams("basic").parse("batch_size=64,precision=float32")
    hparams.dropout, hparams.learning_rate_constant, hparams.most_tokens = 0.2, 0.02, 0
    return hparams


@tfmgpu.register_model
class Cheap(keras.Model):
    """With `most_tokens`, it acts as a device whose memory holds no more than so many."""

    def __init__(self, spec, hparams):
        super().__init__()
        self.source = keras.layers.Embedding(spec.input_vocab_size, 8)
        self.target = keras.layers.Embedding(spec.target_vocab_size, 8)
        self.dropout = keras.layers.Dropout(hparams.dropout)
        self.logits = keras.layers.Dense(spec.target_vocab_size)
        self.most_tokens = hparams.most_tokens

    def call(self, x, training=False):
        ids = x["decoder_inputs"]
        if training and self.most_tokens:
            ids = tf.ensure_shape(tf.numpy_function(self.allocate, [ids], ids.dtype), ids.shape)
        hidden = self.source(x["inputs"][:, :1]) + self.target(ids)
        if training and self.dropout.rate:  # A draw that names no generator must resume too.
            hidden = keras.random.dropout(hidden, 0.1)
        return self.logits(self.dropout(hidden, training=training))

    def allocate(self, ids):
        if ids.size > self.most_tokens:
            raise MemoryError  # TensorFlow turns it into its ResourceExhaustedError.
        return ids


CHEAP = {"model": "cheap", "hparams_set": "cheap", "hparams": None}
