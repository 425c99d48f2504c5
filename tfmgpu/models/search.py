"""Beam search for a batch of sentences, as one TensorFlow loop."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfmgpu.data import EOS_ID, PAD_ID

_IMPOSSIBLE = -1e9
NO_HYPOTHESIS = _IMPOSSIBLE / 2


class _Uncached:
    """Gives the decoding hooks to a model without them, by running it on each whole prefix."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model

    def start_decoding(self, inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return inputs, inputs[:, :0]

    def decode_step(
        self, ids: tf.Tensor, position: tf.Tensor, inputs: tf.Tensor, prefixes: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        prefixes = tf.concat([prefixes, tf.reshape(ids, [-1, 1])], 1)
        batch = {"inputs": tf.repeat(inputs, ids.shape[1], axis=0), "decoder_inputs": prefixes}
        logits = self.model(batch, training=False)[:, -1]
        return tf.reshape(logits, [-1, ids.shape[1], logits.shape[-1]]), prefixes


class _Open(NamedTuple):
    """The sentences that are still being searched. A finished one is taken out."""

    sentence: tf.Tensor  # [open]: its row in the batch
    ids: tf.Tensor  # [open, beams, length so far], starting with EOS_ID
    log_probability: tf.Tensor  # [open, beams]
    memory: Any  # [open, ...]
    cache: Any  # [open * beams, ...]


def beam_search(
    model: keras.Model, inputs: tf.Tensor, *, beam_size: int, alpha: float, extra_length: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the best ids for each row of `inputs`, padded, and their scores.

    A hypothesis of n tokens, its EOS included, scores log-probability / ((5 + n) / 6) ** alpha,
    and n is at most `extra_length` more than its own input's length. A sentence ends when no
    open hypothesis can still win; with `beam_size=1` the search is greedy.
    """
    ids, scores = best_hypotheses(
        model, inputs, 1, beam_size=beam_size, alpha=alpha, extra_length=extra_length
    )
    return ids[:, 0], scores[:, 0]


def best_hypotheses(
    model: keras.Model,
    inputs: tf.Tensor,
    wanted: int,
    *,
    beam_size: int,
    alpha: float,
    extra_length: int,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Like `beam_search`, but with an axis for each row's `wanted` best, the best first.

    Where there are fewer, the rest score under `NO_HYPOTHESIS`.
    """
    decoder = model if hasattr(model, "decode_step") else _Uncached(model)
    count = tf.shape(inputs)[0]
    limits = tf.math.count_nonzero(inputs, 1, dtype=tf.int32) + extra_length
    width = tf.shape(inputs)[1] + extra_length

    def penalty(length: tf.Tensor) -> tf.Tensor:
        return ((5 + tf.cast(length, tf.float32)) / 6) ** alpha

    def step(length: tf.Tensor, state: _Open, best: tf.Tensor, best_score: tf.Tensor) -> Any:
        limit = tf.gather(limits, state.sentence)
        logits, cache = decoder.decode_step(
            state.ids[:, :, -1], length - 1, state.memory, state.cache
        )
        totals = state.log_probability[:, :, None] + tf.nn.log_softmax(tf.cast(logits, tf.float32))
        top, beams, tokens = _candidates(totals, 2 * beam_size)

        # A hypothesis may end if that is among the best continuations, and must at its limit.
        endings = totals[:, :, EOS_ID]
        may_end = (endings >= top[:, beam_size - 1, None]) | (length >= limit)[:, None]
        is_real = endings > NO_HYPOTHESIS
        scores = tf.where(may_end & is_real, endings / penalty(length), _IMPOSSIBLE)
        padding = [[0, 0], [0, 0], [0, width - length + 1]]
        ended = tf.pad(state.ids[:, :, 1:], padding, constant_values=PAD_ID)
        known, known_scores = _rows((best, best_score), state.sentence)
        scores, places = tf.math.top_k(tf.concat([known_scores, scores], 1), wanted)
        ended = tf.gather(tf.concat([known, ended], 1), places, batch_dims=1)
        best = tf.tensor_scatter_nd_update(best, state.sentence[:, None], ended)
        best_score = tf.tensor_scatter_nd_update(best_score, state.sentence[:, None], scores)

        top, chosen = tf.math.top_k(tf.where(tokens == EOS_ID, _IMPOSSIBLE, top), beam_size)
        beams, tokens = (tf.gather(x, chosen, batch_dims=1) for x in (beams, tokens))
        ids = tf.concat([tf.gather(state.ids, beams, batch_dims=1), tokens[:, :, None]], 2)
        hopeful = ~may_end[:, 0] if beam_size == 1 else top[:, 0] / penalty(limit) > scores[:, -1]
        keep = tf.cast(tf.where(hopeful & (length < limit))[:, 0], tf.int32)
        parents = tf.reshape(keep[:, None] * beam_size + tf.gather(beams, keep), [-1])
        sentence, ids, top, memory = _rows((state.sentence, ids, top, state.memory), keep)
        return (
            length + 1,
            _Open(sentence, ids, top, memory, _rows(cache, parents)),
            best,
            best_score,
        )

    memory, cache = decoder.start_decoding(inputs)
    start = _Open(
        sentence=tf.range(count),
        ids=tf.fill([count, beam_size, 1], EOS_ID),
        # The beams begin alike, so all but one are ruled out.
        log_probability=tf.tile([[0.0] + [_IMPOSSIBLE] * (beam_size - 1)], [count, 1]),
        memory=memory,
        cache=_rows(cache, tf.repeat(tf.range(count), beam_size)),
    )
    shapes = _Open(
        sentence=tf.TensorShape([None]),
        ids=tf.TensorShape([None, beam_size, None]),
        log_probability=tf.TensorShape([None, beam_size]),
        memory=tf.nest.map_structure(_loose_shape, memory),
        cache=tf.nest.map_structure(_loose_shape, cache),
    )
    none_yet = tf.fill([count, wanted, width], PAD_ID), tf.fill([count, wanted], _IMPOSSIBLE)
    _, _, best, best_score = tf.while_loop(
        lambda length, state, *_: tf.size(state.sentence) > 0,
        step,
        (tf.constant(1), start, *none_yet),
        shape_invariants=(
            tf.TensorShape([]),
            shapes,
            tf.TensorShape([None, wanted, None]),
            tf.TensorShape([None, wanted]),
        ),
    )
    return best, best_score


def _candidates(totals: tf.Tensor, count: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return each sentence's best `count` continuations: log-probability, beam and token."""
    _, beams, vocab_size = totals.shape
    totals += tf.one_hot(PAD_ID, vocab_size, on_value=_IMPOSSIBLE)
    top, index = tf.math.top_k(tf.reshape(totals, [-1, beams * vocab_size]), count)
    return top, index // vocab_size, index % vocab_size


def _rows(tensors: Any, index: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda tensor: tf.gather(tensor, index), tensors)


def _loose_shape(tensor: tf.Tensor) -> tf.TensorShape:
    """Let the first axis shrink, and an axis that starts empty grow."""
    return tf.TensorShape([None, *(size or None for size in tensor.shape[1:])])
