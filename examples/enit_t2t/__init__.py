"""An English-Italian problem as written for tensor2tensor. ../enit has it in tfmgpu's style.

With train.en, train.it, dev.en and dev.it in the folder corpus:

    TASK="--t2t_usr_dir=examples/enit_t2t --problem=translate_enit --data_dir=data"
    RUN="--model=transformer --hparams_set=transformer_enit --output_dir=runs/enit"
    t2t-datagen $TASK --tmp_dir=corpus
    t2t-trainer $TASK $RUN --train_steps=1000 --worker_gpu=8
    t2t-decoder $TASK $RUN --decode_from_file=corpus/dev.en --decode_to_file=dev.out
    t2t-bleu --translation=dev.out --reference=corpus/dev.it

Without GPUs, write --cpu_devices=8 for --worker_gpu=8.
"""

from . import translate_enit as translate_enit
