"""An English-Italian problem in tfmgpu's style. ../enit_t2t has it in tensor2tensor's.

With train.en, train.it, dev.en and dev.it in the folder corpus:

    tfmgpu train --usr_dir=examples/enit --problem=translate_enit --tmp_dir=corpus \\
        --hparams_set=transformer_enit --train_steps=1000 --output_dir=runs/enit
    tfmgpu evaluate --output_dir=runs/enit --test corpus/dev.en corpus/dev.it
"""

import tfmgpu


@tfmgpu.register_problem
class TranslateEnit(tfmgpu.TranslateProblem):
    """English to Italian, from four files in --tmp_dir."""

    approx_vocab_size = 2048

    def source_data_files(self, split):
        name = "train" if split == "train" else "dev"
        return [(f"{name}.en", f"{name}.it")]


@tfmgpu.register_hparams
def transformer_enit():
    """transformer_tiny with a warm-up that suits a small corpus."""
    return tfmgpu.registry.hparams("transformer_tiny").parse(
        "batch_size=512,max_length=64,learning_rate_constant=0.5,learning_rate_warmup_steps=200"
    )
