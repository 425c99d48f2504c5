"""The names of TensorFlow 1 that problem files use after `import tensorflow as tf`."""

from types import SimpleNamespace

import tensorflow as tf
from absl import flags

from tfmgpu.t2t.hparams import T2THParams


def restore_names() -> None:
    """Add them to the module, where TensorFlow 2 has nothing under those names."""
    names = ("app", "flags", "gfile", "logging", "python_io")
    restored = {name: getattr(tf.compat.v1, name) for name in names}
    restored["contrib"] = SimpleNamespace(training=SimpleNamespace(HParams=T2THParams))
    for name, value in restored.items():
        vars(tf).setdefault(name, value)
    # Or else reading a flag of the user's own would parse this program's arguments.
    flags.FLAGS.mark_as_parsed()
