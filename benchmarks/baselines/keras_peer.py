"""`transformer_bench` written well in stock Keras: its own layers, tied embeddings, sparse loss."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from keras_step import keras_step
from timing import Job

HIDDEN, FILTER, HEADS, LAYERS, DROPOUT, SMOOTHING = 256, 1024, 4, 3, 0.1, 0.1


class TiedEmbedding(layers.Layer):
    def __init__(self, vocab_size):
        super().__init__()
        initializer = keras.initializers.RandomNormal(stddev=HIDDEN**-0.5)
        self.table = self.add_weight((vocab_size, HIDDEN), initializer)
        angles = np.arange(256)[:, None] * np.logspace(0, -4, HIDDEN // 2)
        self.timing = np.concatenate([np.sin(angles), np.cos(angles)], -1)

    def call(self, x, reverse=False):
        if reverse:
            flat = tf.matmul(tf.reshape(x, [-1, HIDDEN]), self.table, transpose_b=True)
            return tf.reshape(flat, [tf.shape(x)[0], -1, self.table.shape[0]])
        timing = ops.cast(self.timing, self.compute_dtype)[: tf.shape(x)[1]]
        return tf.gather(self.table, x) * HIDDEN**0.5 + timing


def norm(x):
    return layers.LayerNormalization(epsilon=1e-6)(x)


def attention(x, memory=None, mask=None):
    normed = norm(x)
    mixed = layers.MultiHeadAttention(HEADS, HIDDEN // HEADS, dropout=DROPOUT, use_bias=False)(
        normed,
        normed if memory is None else memory,
        attention_mask=mask,
        use_causal_mask=mask is None,
    )
    return x + layers.Dropout(DROPOUT)(mixed)


def feed_forward(x):
    wide = layers.Dropout(DROPOUT)(layers.Dense(FILTER, "relu")(norm(x)))
    return x + layers.Dropout(DROPOUT)(layers.Dense(HIDDEN)(wide))


def transformer(vocab_size):
    source, target = keras.Input([None], dtype="int32"), keras.Input([None], dtype="int32")
    embedding, mask = TiedEmbedding(vocab_size), ops.expand_dims(source > 0, 1)
    x = layers.Dropout(DROPOUT)(embedding(source))
    for _ in range(LAYERS):
        x = feed_forward(attention(x, mask=mask))
    memory = norm(x)
    x = layers.Dropout(DROPOUT)(embedding(target))
    for _ in range(LAYERS):
        x = feed_forward(attention(attention(x), memory, mask))
    return keras.Model([source, target], embedding(norm(x), reverse=True))


def smoothed_loss(targets, logits):
    targets = tf.cast(targets, tf.int32)
    plain = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits)
    own = tf.gather(logits, targets, batch_dims=2)
    return plain + SMOOTHING * (own - tf.reduce_mean(logits, -1))


def make_strategy(job):
    if job.devices == 1:
        return tf.distribute.get_strategy()
    if not job.on_gpus:
        logical = [tf.config.LogicalDeviceConfiguration()] * job.devices
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices()[0], logical)
    kind = "GPU" if job.on_gpus else "CPU"
    return tf.distribute.MirroredStrategy([f"{kind}:{n}" for n in range(job.devices)])


def main():
    job = Job()
    keras.config.set_dtype_policy("mixed_" * (job.precision != "float32") + job.precision)
    with make_strategy(job).scope():
        model = transformer(job.vocab_size)
        optimizer = keras.optimizers.Adam(1e-4, 0.9, 0.98, 1e-9)
        model.compile(optimizer, smoothed_loss, jit_compile=job.xla)
    batches = job.bucketed_batches()
    if job.devices > 1:
        ids = tf.TensorSpec([None, None], tf.int32)
        dataset = tf.data.Dataset.from_generator(lambda: batches, output_signature=(ids,) * 3)
        dataset = dataset.map(lambda s, d, t: ((s, d), t, tf.cast(t > 0, tf.float32)))
        job.serve(keras_step(model, dataset))
        return

    def step():  # Alone it may use XLA, which wants each bucket's own shape.
        source, decoder_inputs, targets = next(batches)
        model.train_on_batch([source, decoder_inputs], targets, (targets > 0).astype("float32"))
        return int((targets > 0).sum())

    job.serve(step)


if __name__ == "__main__":
    main()
