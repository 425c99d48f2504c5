"""The hparams functions of `models.transformer`, `models.lstm` and `layers.common_hparams`."""

import functools

from tfmgpu import registry
from tfmgpu.t2t.hparams import T2THParams as HParams

_SETS = {
    name: name
    for name in (
        "lstm_attention",
        "lstm_bahdanau_attention",
        "lstm_luong_attention",
        "lstm_seq2seq",
        "transformer_base",
        "transformer_base_multistep8",
        "transformer_base_single_gpu",
        "transformer_base_v1",
        "transformer_base_v2",
        "transformer_base_v3",
        "transformer_big",
        "transformer_big_single_gpu",
        "transformer_small",
        "transformer_test",
        "transformer_tiny",
    )
}
__all__ = ["HParams", "basic_params1", *_SETS]


def _opened(name: str) -> HParams:
    return HParams.of(registry.hparams(name))


globals().update({name: functools.partial(_opened, ours) for name, ours in _SETS.items()})


def basic_params1() -> HParams:
    """Return the set that tensor2tensor builds all others on."""
    hparams = registry.hparams("lstm_seq2seq")
    hparams.del_hparam("bidirectional_encoder")
    hparams.parse("batch_size=4096,num_hidden_layers=4,hidden_size=64,weight_decay=1e-6")
    hparams.layer_preprocess_sequence, hparams.layer_postprocess_sequence = "none", "dan"
    hparams.layer_prepostprocess_dropout, hparams.norm_epsilon = 0.1, 1e-6
    return HParams.of(hparams)
