"""A Transformer for one sentence pair, written from the paper with no shortcut."""

import numpy as np
import tensorflow as tf


def plain_logits(model, source, decoder_inputs):
    """Return [target length, vocabulary], using only the weights and hparams of `model`."""
    size, heads = model.hparams.hidden_size, model.hparams.num_heads
    pre_norm = model.hparams.layer_preprocess_sequence == "n"

    def norm(layer, x):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return (x - mean) / tf.sqrt(variance + 1e-6) * layer.scale.value + layer.bias.value

    def embed(layer, ids):
        angles = np.arange(len(ids))[:, None] / 10_000 ** (np.arange(size // 2) / (size // 2 - 1))
        vectors = tf.one_hot(ids, layer.table.shape[0]) @ layer.table.value
        return vectors * size**0.5 + np.hstack([np.sin(angles), np.cos(angles)])

    def attend(layer, queries, keys, values, causal=False):
        outputs = []
        parts = (tf.split(x, heads, 1) for x in (queries, keys, values))
        for query, key, value in zip(*parts, strict=True):
            scores = query @ tf.transpose(key) / (size // heads) ** 0.5
            if causal:
                scores += np.triu(np.full(scores.shape, -np.inf), 1)
            outputs.append(tf.nn.softmax(scores) @ value)
        return tf.concat(outputs, 1) @ layer.combine.value

    def self_attention(layer, x, causal):
        return attend(layer, *tf.split(x @ layer.query_key_value.value, 3, 1), causal)

    def cross_attention(layer, x, encoded):
        return attend(
            layer, x @ layer.query.value, *tf.split(encoded @ layer.key_value.value, 2, 1)
        )

    def feed_forward(layer, x):
        wide = tf.nn.relu(x @ layer.widen.value + layer.widen_bias.value)
        return wide @ layer.narrow.value + layer.narrow_bias.value

    def residual(branch, layer, x, *more):
        if pre_norm:
            return x + branch(layer, norm(layer.norm, x), *more)
        return norm(layer.norm, x + branch(layer, x, *more))

    x = embed(model.source_embedding, source)
    for first, second in model.encoder:
        x = residual(feed_forward, second, residual(self_attention, first, x, False))
    encoded = norm(model.encoder_norm, x) if pre_norm else x
    x = embed(model.target_embedding, decoder_inputs)
    for first, second, third in model.decoder:
        x = residual(cross_attention, second, residual(self_attention, first, x, True), encoded)
        x = residual(feed_forward, third, x)
    x = norm(model.decoder_norm, x) if pre_norm else x
    return x @ tf.transpose(model.softmax.table.value)
