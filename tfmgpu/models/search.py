"""Beam search for a batch of sentences, as one TensorFlow loop.

Ids and indices are int64 here, and only sizes are int32. TensorFlow does most int32 arithmetic on
the host, which would have to wait for the GPU each time. As it is, it waits once a token, to learn
which sentences are still open.
"""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfmgpu.data import EOS_ID, PAD_ID

_IMPOSSIBLE = -1e9
NO_HYPOTHESIS = _IMPOSSIBLE / 2
_BLOCK = 64
LENGTH_PENALTIES = {"smoothed": lambda n: (5 + n) / 6, "plain": lambda n: n}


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
    ended: tf.Tensor  # [open]: how many of its hypotheses have ended
    memory: Any  # [open, ...]
    cache: Any  # [open * beams, ...]


def beam_search(
    model: keras.Model,
    inputs: tf.Tensor,
    wanted: int = 1,
    *,
    beam_size: int,
    alpha: float,
    extra_length: int,
    length_penalty: str = "smoothed",
    early_stopping: bool = False,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the `wanted` best hypotheses for each row of `inputs`: padded ids, and scores.

    A hypothesis of n tokens, its EOS included, scores log-probability / penalty(n) ** alpha, and
    n is at most `extra_length` more than its own input's length. The best comes first. Where
    there are fewer than `wanted`, the rest score under `NO_HYPOTHESIS`.

    A sentence ends when no open hypothesis can still win, or with `early_stopping` once
    `beam_size` have ended. With `beam_size=1` the search is greedy.
    """
    decoder = model if hasattr(model, "decode_step") else _Uncached(model)
    ids_dtype = getattr(decoder, "decoding_dtype", tf.int32)
    rows = tf.shape(inputs)[0]
    limits = tf.math.count_nonzero(inputs, 1) + extra_length
    width = tf.shape(inputs)[1] + extra_length

    def penalty(length: tf.Tensor) -> tf.Tensor:
        return LENGTH_PENALTIES[length_penalty](tf.cast(length, tf.float32)) ** alpha

    def step(length: tf.Tensor, state: _Open, best: tf.Tensor, best_score: tf.Tensor) -> Any:
        limit = tf.gather(limits, state.sentence)
        at_limit = tf.cast(length, tf.int64) >= limit
        latest = tf.cast(state.ids[:, :, -1], ids_dtype)
        logits, cache = decoder.decode_step(latest, length - 1, state.memory, state.cache)
        log_probabilities = tf.nn.log_softmax(tf.cast(logits, tf.float32))
        top, beams, tokens = _candidates(state.log_probability, log_probabilities)

        # A hypothesis may end if that is among the best continuations, and must at its limit.
        endings = state.log_probability + log_probabilities[:, :, EOS_ID]
        may_end = (endings >= top[:, beam_size - 1, None]) | at_limit[:, None]
        ends = may_end & (endings > NO_HYPOTHESIS)
        count = state.ended + tf.math.count_nonzero(ends, 1)
        scores = tf.where(ends, endings / penalty(length), _IMPOSSIBLE)
        padding = _padding(tf.shape(state.ids)[0], beam_size, width - length + 1)
        ended = tf.concat([state.ids[:, :, 1:], padding], 2)  # tf.pad has no GPU kernel for int64.
        known, known_scores = _rows((best, best_score), state.sentence)
        scores, places = _top_k(tf.concat([known_scores, scores], 1), wanted)
        ended = tf.gather(tf.concat([known, ended], 1), places, batch_dims=1)
        best = _with_rows(best, state.sentence, ended)
        best_score = _with_rows(best_score, state.sentence, scores)

        top, chosen = _top_k(tf.where(tokens == EOS_ID, _IMPOSSIBLE, top), beam_size)
        beams, tokens = (tf.gather(x, chosen, batch_dims=1) for x in (beams, tokens))
        ids = tf.concat([tf.gather(state.ids, beams, batch_dims=1), tokens[:, :, None]], 2)
        hopeful = top[:, 0] / penalty(limit) > scores[:, -1]
        if early_stopping or beam_size == 1:
            hopeful &= count < beam_size
        keep = tf.where(tf.cast(hopeful & ~at_limit, tf.int32))[:, 0]
        parents = tf.reshape(keep[:, None] * beam_size + tf.gather(beams, keep), [-1])
        kept = _rows(_Open(state.sentence, ids, top, count, state.memory, cache=()), keep)
        return length + 1, kept._replace(cache=_rows(cache, parents)), best, best_score

    memory, cache = decoder.start_decoding(inputs)
    sentences = tf.cast(tf.range(rows), tf.int64)
    start = _Open(
        sentence=sentences,
        ids=tf.fill([rows, beam_size, 1], tf.constant(EOS_ID, tf.int64)),
        # The beams begin alike, so all but one are ruled out.
        log_probability=tf.tile([[0.0] + [_IMPOSSIBLE] * (beam_size - 1)], [rows, 1]),
        ended=tf.zeros([rows], tf.int64),
        memory=memory,
        cache=_rows(cache, tf.repeat(sentences, beam_size)),
    )
    shapes = _Open(
        sentence=tf.TensorShape([None]),
        ids=tf.TensorShape([None, beam_size, None]),
        log_probability=tf.TensorShape([None, beam_size]),
        ended=tf.TensorShape([None]),
        memory=tf.nest.map_structure(_loose_shape, memory),
        cache=tf.nest.map_structure(_loose_shape, cache),
    )
    none_yet = _padding(rows, wanted, width), tf.fill([rows, wanted], _IMPOSSIBLE)
    _, _, best, best_score = tf.while_loop(
        lambda length, state, *_: tf.minimum(tf.size(state.sentence), width + 1 - length) > 0,
        step,
        (tf.constant(1), start, *none_yet),
        shape_invariants=(
            tf.TensorShape([]),
            shapes,
            tf.TensorShape([None, wanted, None]),
            tf.TensorShape([None, wanted]),
        ),
    )
    return tf.cast(best, tf.int32), best_score


def _candidates(
    so_far: tf.Tensor, log_probabilities: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return each sentence's best continuations, two a beam: log-probability, beam and token."""
    _, beams, vocab_size = log_probabilities.shape
    # Narrowing each beam first leaves one pass over the vocabulary. Padding and EOS may take two.
    each = min(beams + 2, vocab_size)
    top, tokens = _top_tokens(log_probabilities, each)
    totals = tf.where(tokens == PAD_ID, _IMPOSSIBLE, so_far[:, :, None] + top)
    pairs = tf.range(beams, dtype=tf.int64)[:, None] * vocab_size + tokens
    totals, pairs = (tf.reshape(x, [-1, beams * each]) for x in (totals, pairs))
    top, index = _top_k(totals, 2 * beams)
    pairs = tf.gather(pairs, index, batch_dims=1)
    return top, pairs // vocab_size, pairs % vocab_size


def _top_tokens(scores: tf.Tensor, count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Return `top_k` of [sentences, beams, vocabulary], which lie in the best `count` blocks.

    Finding a block's maximum takes a fraction of the time that `top_k` spends on it.
    """
    _, beams, vocab_size = scores.shape
    if vocab_size < 4 * count * _BLOCK:
        return _top_k(scores, count)
    filler = tf.fill([tf.shape(scores)[0], beams, -vocab_size % _BLOCK], _IMPOSSIBLE)
    blocks = tf.reshape(
        tf.concat([scores, filler], 2), [-1, beams, -(-vocab_size // _BLOCK), _BLOCK]
    )
    _, best = _top_k(tf.reduce_max(blocks, -1), count)
    chosen = tf.reshape(tf.gather(blocks, best, batch_dims=2), [-1, beams, count * _BLOCK])
    top, index = _top_k(chosen, count)
    tokens = tf.gather(best, index // _BLOCK, batch_dims=2) * _BLOCK + index % _BLOCK
    return top, tf.where(tokens < vocab_size, tokens, PAD_ID)  # A model may rule out nearly all.


def _top_k(scores: tf.Tensor, count: int) -> tuple[tf.Tensor, tf.Tensor]:
    top, index = tf.math.top_k(scores, count)  # Its GPU kernel has no int64 indices.
    return top, tf.cast(index, tf.int64)


def _padding(*shape: tf.Tensor | int) -> tf.Tensor:
    return tf.fill(shape, tf.constant(PAD_ID, tf.int64))


def _rows(tensors: Any, index: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda tensor: tf.gather(tensor, index), tensors)


def _with_rows(table: tf.Tensor, index: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Replace some rows. In float64, as the GPU's kernel takes integers to the host and back."""
    wide_table, wide_rows = tf.cast(table, tf.float64), tf.cast(rows, tf.float64)
    return tf.cast(tf.tensor_scatter_nd_update(wide_table, index[:, None], wide_rows), table.dtype)


def _loose_shape(tensor: tf.Tensor) -> tf.TensorShape:
    """Let the first axis shrink, and an axis that starts empty grow."""
    return tf.TensorShape([None, *(size or None for size in tensor.shape[1:])])
