"""A SavedModel whose `serving_default` takes `inputs` and returns `outputs`."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from tfmgpu.errors import unknown_name
from tfmgpu.training.plugin import TrainerPlugin


def write_saved_model(
    plugin: TrainerPlugin,
    folder: Path,
    decode_hparams: str | dict[str, Any] | None,
    default_signature: str | None,
) -> dict[str, Any]:
    """Write the model with all that comes before and after it, and describe its signature."""
    module = tf.Module()
    module.weights = [variable.value for variable in plugin.run.model.variables]
    functions = plugin.signatures(module, folder, decode_hparams)
    if default_signature not in (None, *functions):
        raise unknown_name("signature", default_signature, functions)
    signatures = {name: function.get_concrete_function() for name, function in functions.items()}
    default = signatures["serving_default"] = signatures[default_signature or "serving_default"]
    tf.saved_model.save(module, str(folder), signatures)
    return {
        "inputs": {spec.name: _describe(spec) for spec in default.structured_input_signature[0]},
        "outputs": {name: _describe(value) for name, value in default.structured_outputs.items()},
    }


def _describe(tensor: tf.Tensor | tf.TensorSpec) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in tensor.shape)
    return f"{tensor.dtype.name} [{sizes}]"
