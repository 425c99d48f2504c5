import shutil
from pathlib import Path

import filelock
import pytest

from tests.training.runs import toy_flags
from tfmgpu.training.options import TrainOptions
from tfmgpu.training.trainer import train_in_folder


@pytest.fixture(scope="session")
def translator(tmp_path_factory, worker_id):
    """The folder of a Transformer on subwords, trained once for all processes. Leave it as is."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "translator"
    folder.mkdir(exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        if not (folder / "run" / "report.html").exists():
            steps = {"train_steps": 200, "log_every": 20, "eval_every": 100, "save_every": 20}
            flags = toy_flags(folder, vocab_type="subword", vocab_size=330, profile=True, **steps)
            train_in_folder(TrainOptions.from_keywords(flags))
    return folder / "run"


@pytest.fixture
def stored(tmp_path):
    """A folder with a ready-made run of each kind, and its data, for a test to change."""
    shutil.unpack_archive(Path(__file__).parents[1] / "formats" / "version-1.zip", tmp_path)
    return tmp_path
