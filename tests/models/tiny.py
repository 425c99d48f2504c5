"""Tiny models with lively weights, and batches for them."""

import keras
import numpy as np

import tfmgpu
from tfmgpu.data import TextSpec
from tfmgpu.models.build import make_model

VOCAB = 12
_SETS = {
    "transformer": ("transformer_tiny", "hidden_size=8,filter_size=16,num_heads=2"),
    "lstm_seq2seq": ("lstm_seq2seq", "hidden_size=8"),
    "lstm_seq2seq_attention": ("lstm_attention_fast", "hidden_size=8"),
}
PAIRS = [([3, 4, 5, 1], [6, 7, 1]), ([8, 1], [9, 10, 11, 2, 1]), ([2, 2, 9, 1], [5, 1])]


def tiny_model(name, changes=""):
    hparams_set, sizes = _SETS[name]
    hparams = tfmgpu.registry.hparams(hparams_set).parse(f"{sizes},precision=float32")
    keras.utils.set_random_seed(0)
    model = make_model(name, "text", TextSpec(VOCAB, VOCAB, True), hparams.parse(changes))
    rng = np.random.default_rng(0)  # Zero biases and unit scales would hide mistakes.
    model.set_weights([w + rng.normal(0, 0.2, w.shape) for w in model.get_weights()])
    return model


def padded(rows, width=None):
    width = width or max(map(len, rows))
    return np.array([[*row, *[0] * (width - len(row))] for row in rows], "int32")


def shifted(target):
    return [1, *target[:-1]]


def padded_batch(pairs=PAIRS):
    sources, targets = zip(*pairs, strict=True)
    x = {"inputs": padded(sources), "decoder_inputs": padded([shifted(t) for t in targets])}
    return x, padded(targets)


def packed_batch(rows=(PAIRS[:2], PAIRS[2:])):
    def lay_out(side, width, value):
        return padded(
            [[v for n, p in enumerate(r) for v in value(n, p[side])] for r in rows], width
        )

    x = {
        "packed_inputs": lay_out(0, 7, lambda n, ids: ids),
        "input_segments": lay_out(0, 7, lambda n, ids: [n + 1] * len(ids)),
        "input_positions": lay_out(0, 7, lambda n, ids: range(len(ids))),
        "packed_decoder_inputs": lay_out(1, 9, lambda n, ids: shifted(ids)),
        "target_segments": lay_out(1, 9, lambda n, ids: [n + 1] * len(ids)),
        "target_positions": lay_out(1, 9, lambda n, ids: range(len(ids))),
    }
    return x, lay_out(1, 9, lambda n, ids: ids)
