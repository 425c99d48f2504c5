"""The Transformer of Vaswani et al. (2017), on packed or on padded rows."""

import dataclasses
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfmgpu import registry
from tfmgpu.data import PAD_ID, TextSpec
from tfmgpu.hparams import HParams
from tfmgpu.models import layers, transformer_sets


class _Side(NamedTuple):
    """The source or the target of a batch. Each member is [rows, length]."""

    ids: tf.Tensor
    segments: tf.Tensor  # Which sentence of the row a token belongs to; 0 on padding.
    positions: tf.Tensor

    @classmethod
    def one_sentence_a_row(cls, ids: tf.Tensor) -> "_Side":
        positions = tf.cumsum(tf.ones_like(ids), axis=1, exclusive=True)
        return cls(ids, tf.cast(ids != PAD_ID, tf.int32), positions)

    def sees(self, keys: "_Side") -> tf.Tensor:
        """Return the attention mask that keeps each token within its own sentence pair."""
        return self.segments[:, None, :, None] == keys.segments[:, None, None, :]


@registry.register_model
@keras.saving.register_keras_serializable("tfmgpu")
class Transformer(keras.Model):
    """An encoder-decoder with attention, for text. Returns logits, [rows, length, vocabulary]."""

    accepts_packed_rows = True
    default_hparams_set = "transformer_base"
    suggest_recipe = staticmethod(transformer_sets.suggest_recipe)
    check_hparams = staticmethod(transformer_sets.check_hparams)

    def __init__(self, spec: TextSpec, hparams: HParams, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.check_hparams(hparams)
        self.spec, self.hparams = spec, hparams.copy()

        def make(kind: type, name: str, *sizes: int) -> Any:
            return kind(*sizes, hparams, name=name, dtype=self.dtype_policy)

        def stack(name: str, depth: int, *kinds: type) -> list[list[Any]]:
            return [
                [make(kind, f"{name}_{n}_{registry.default_name(kind.__name__)}") for kind in kinds]
                for n in range(depth or hparams.num_hidden_layers)
            ]

        def final_norm(name: str) -> Any:
            # A post-norm stack already ends in a normalisation.
            pre_norm = hparams.layer_preprocess_sequence == "n"
            return make(layers.LayerNorm, name) if pre_norm else None

        tied = hparams.shared_embedding_and_softmax_weights
        self.target_embedding = make(layers.Embedding, "embedding", spec.target_vocab_size)
        self.source_embedding = (
            self.target_embedding
            if tied and spec.shared_vocab
            else make(layers.Embedding, "source_embedding", spec.input_vocab_size)
        )
        self.encoder = stack(
            "encoder", hparams.num_encoder_layers, layers.SelfAttention, layers.FeedForward
        )
        self.encoder_norm = final_norm("encoder_norm")
        self.decoder = stack(
            "decoder",
            hparams.num_decoder_layers,
            layers.SelfAttention,
            layers.CrossAttention,
            layers.FeedForward,
        )
        self.decoder_norm = final_norm("decoder_norm")
        self.softmax = (
            self.target_embedding
            if tied
            else make(layers.Embedding, "softmax", spec.target_vocab_size)
        )
        self.built = True

    def call(self, x: dict[str, tf.Tensor], training: bool | None = None) -> tf.Tensor:
        if "packed_inputs" in x:
            source = _Side(x["packed_inputs"], x["input_segments"], x["input_positions"])
            target = _Side(x["packed_decoder_inputs"], x["target_segments"], x["target_positions"])
        else:
            source = _Side.one_sentence_a_row(x["inputs"])
            target = _Side.one_sentence_a_row(x["decoder_inputs"])
        rows, length = tf.shape(target.ids)[0], tf.shape(target.ids)[1]
        past_visible = target.sees(target) & (tf.range(length)[:, None] >= tf.range(length))
        source_visible = target.sees(source)

        encoded = self._encode(source, training)
        hidden = self._embed(self.target_embedding, target, training)
        for self_attention, cross_attention, feed_forward in self.decoder:
            hidden = self_attention(hidden, past_visible, training=training)
            memory = cross_attention.remember(encoded, rows)
            hidden = cross_attention(hidden, memory, source_visible, training=training)
            hidden = feed_forward(hidden, training=training)
        return self._logits(hidden, rows, length)

    def start_decoding(self, inputs: tf.Tensor) -> tuple[Any, Any]:
        """Return the source as each layer reads it, and an empty cache of past keys and values."""
        rows = tf.shape(inputs)[0]
        encoded = self._encode(_Side.one_sentence_a_row(inputs), training=False)
        memories = [
            cross_attention.remember(encoded, rows) for _, cross_attention, _ in self.decoder
        ]
        cache = [(keys[:, :, :0], values[:, :, :0]) for keys, values in memories]
        return (memories, (inputs != PAD_ID)[:, None, None, :]), cache

    def decode_step(
        self, ids: tf.Tensor, position: tf.Tensor, memory: Any, cache: Any
    ) -> tuple[tf.Tensor, Any]:
        """Score the token after `ids`, [sentences, beams], which stand at `position`."""
        memories, source_visible = memory
        timing = layers.timing_signal(position[None], self.hparams.hidden_size)
        hidden = self.target_embedding(ids, tf.zeros_like(ids), timing, training=False)
        new_cache = []
        for block, layer_memory, past in zip(self.decoder, memories, cache, strict=True):
            self_attention, cross_attention, feed_forward = block
            hidden, past = self_attention.step(hidden, past)
            # A sentence's beams act as one row of queries, so its source is never copied.
            hidden = cross_attention(hidden, layer_memory, source_visible, training=False)
            hidden = feed_forward(hidden, training=False)
            new_cache.append(past)
        return self._logits(hidden, tf.shape(ids)[0], tf.shape(ids)[1]), new_cache

    def _embed(self, embedding: layers.Embedding, side: _Side, training: bool | None) -> tf.Tensor:
        timing = layers.timing_signal(tf.range(tf.shape(side.ids)[1]), self.hparams.hidden_size)
        return embedding(side.ids, side.positions, timing, training=training)

    def _encode(self, source: _Side, training: bool | None) -> tf.Tensor:
        visible = source.sees(source)
        hidden = self._embed(self.source_embedding, source, training)
        for self_attention, feed_forward in self.encoder:
            hidden = self_attention(hidden, visible, training=training)
            hidden = feed_forward(hidden, training=training)
        return self.encoder_norm(hidden) if self.encoder_norm else hidden

    def _logits(self, hidden: tf.Tensor, rows: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        logits = self.softmax.logits(self.decoder_norm(hidden) if self.decoder_norm else hidden)
        return tf.reshape(logits, [rows, length, self.spec.target_vocab_size])

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "dtype": self.dtype_policy.name,
            "spec": dataclasses.asdict(self.spec),
            "hparams": self.hparams.values(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Transformer":
        objects = {"spec": TextSpec(**config["spec"]), "hparams": HParams(**config["hparams"])}
        return cls(**{**config, **objects})
