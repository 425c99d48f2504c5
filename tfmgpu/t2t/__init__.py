"""tensor2tensor's commands and import names, translated into tfmgpu's.

Importing this package does not import TensorFlow.
"""

from tfmgpu.t2t.imports import provide_import_names

__all__ = ["provide_import_names"]
