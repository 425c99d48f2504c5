"""Nothing here knows of tfmgpu."""

from tensor2tensor.data_generators import problem, translate
from tensor2tensor.models import transformer
from tensor2tensor.utils import registry

# The archive, which may be a URL, is needed only if its files are not in --tmp_dir.
_TRAIN_DATASETS = [["enit.tgz", ("train.en", "train.it")]]
_DEV_DATASETS = [["enit.tgz", ("dev.en", "dev.it")]]


@registry.register_problem
class TranslateEnit(translate.TranslateProblem):
    """English to Italian, from four files in --tmp_dir."""

    @property
    def approx_vocab_size(self):
        return 2**11

    def source_data_files(self, dataset_split):
        return _TRAIN_DATASETS if dataset_split == problem.DatasetSplit.TRAIN else _DEV_DATASETS


@registry.register_hparams
def transformer_enit():
    """transformer_tiny with a warm-up that suits a small corpus."""
    hparams = transformer.transformer_tiny()
    hparams.batch_size = 512
    hparams.max_length = 64
    hparams.learning_rate_constant = 0.5
    hparams.learning_rate_warmup_steps = 200
    return hparams
