"""A Transformer as a CTranslate2 model."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfmgpu.data import EOS_ID, PAD_ID, Vocabulary
from tfmgpu.errors import Error, unknown_name
from tfmgpu.models import Transformer
from tfmgpu.models.transformer_layers import timing_signal
from tfmgpu.tasks.text.libraries import require
from tfmgpu.tasks.text.run import TextRun

_QUANTIZATIONS = ("int8", "int8_float16", "int8_bfloat16", "int16", "float16", "float32")
_POSITIONS = 2048  # CTranslate2 cuts inputs at 1,024 tokens unless told otherwise.


def write_ctranslate2(run: TextRun, folder: Path, quantization: str | None) -> dict[str, Any]:
    """Write the weights, the lists of tokens and the vocabularies' own files."""
    model, hparams = run.model, run.hparams
    if type(model) is not Transformer:
        raise Error(
            f"CTranslate2 takes only the model transformer, and this run has {run.config.model}. "
            "Use --format=saved_model."
        )
    if quantization not in (None, *_QUANTIZATIONS):
        raise unknown_name("--quantization", quantization, _QUANTIZATIONS)
    spec = require("ctranslate2").specs.TransformerSpec.from_config(
        (len(model.encoder), len(model.decoder)),
        hparams.num_heads,
        pre_norm=model.encoder_norm is not None,
    )
    _copy_weights(model, spec)
    source, target = (_tokens(run.encoders[side]) for side in ("inputs", "targets"))
    spec.register_source_vocabulary(source)
    spec.register_target_vocabulary(target)
    spec.config.layer_norm_epsilon = hparams.norm_epsilon
    spec.config.add_source_eos = True
    spec.config.eos_token = spec.config.decoder_start_token = target[EOS_ID]
    # CTranslate2 would add these to a vocabulary that lacked them.
    spec.config.bos_token = target[PAD_ID]
    spec.config.unk_token = source[2] if source[2] == target[2] == "<unk>" else target[PAD_ID]
    spec.validate()
    spec.optimize(quantization)
    spec.save(str(folder))
    for side, vocabulary in run.encoders.items():
        (folder / vocabulary.save(folder)["file"]).rename(folder / f"{side}.{vocabulary.suffix}")
    return {"quantization": quantization or "float32"}


def _tokens(vocabulary: Vocabulary) -> list[str]:
    tokens = vocabulary.tokens()
    # CTranslate2 looks tokens up by their text, and has one name for each side's padding and EOS.
    return ["<pad>", "</s>", *tokens[2:]]


def _copy_weights(model: Transformer, spec: Any) -> None:
    positions = timing_signal(tf.range(_POSITIONS), model.hparams.hidden_size).numpy()
    spec.encoder.embeddings[0].weight = model.source_embedding.table.numpy()
    spec.decoder.embeddings.weight = model.target_embedding.table.numpy()
    spec.decoder.projection.weight = model.softmax.table.numpy()
    for stack, blocks, final_norm in (
        (spec.encoder, model.encoder, model.encoder_norm),
        (spec.decoder, model.decoder, model.decoder_norm),
    ):
        stack.position_encodings.encodings = positions
        if final_norm is not None:
            _copy_norm(final_norm, stack.layer_norm)
        for layer, (own, *cross, dense) in zip(stack.layer, blocks, strict=True):
            _copy_attention(own, [own.query_key_value, own.combine], layer.self_attention)
            for other in cross:
                _copy_attention(
                    other, [other.query, other.key_value, other.combine], layer.attention
                )
            _copy_norm(dense.norm, layer.ffn.layer_norm)
            _copy_linear(layer.ffn.linear_0, dense.widen, dense.widen_bias)
            _copy_linear(layer.ffn.linear_1, dense.narrow, dense.narrow_bias)


def _copy_attention(attention: Any, matrices: list[Any], spec: Any) -> None:
    _copy_norm(attention.norm, spec.layer_norm)
    for linear, matrix in zip(spec.linear, matrices, strict=True):
        _copy_linear(linear, matrix)


def _copy_linear(spec: Any, matrix: Any, bias: Any = None) -> None:
    spec.weight = np.ascontiguousarray(matrix.numpy().T)
    if bias is not None:
        spec.bias = bias.numpy()


def _copy_norm(norm: Any, spec: Any) -> None:
    spec.gamma, spec.beta = norm.scale.numpy(), norm.bias.numpy()
