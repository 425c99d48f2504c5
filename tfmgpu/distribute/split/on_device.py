"""Placing a layer by hand."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tfmgpu.devices import settings
from tfmgpu.devices.selection import local_name
from tfmgpu.errors import Error
from tfmgpu.log import log
from tfmgpu.optimizers import internals

_loading = 0  # How many wrappers are being made from their configs.


@keras.saving.register_keras_serializable(package="tfmgpu")
class OnDevice(keras.layers.Layer):
    """Keeps a layer's weights and computation on one device.

    It is called like the layer that it wraps. `LayerSplitStrategy` arranges the other layers
    around it. A saved model loads on any number of devices.

    Args:
        layer: A Keras layer or model.
        device: A name such as "GPU:1", or an index among the devices that train.
    """

    def __init__(self, layer: keras.Layer, device: str | int, **kwargs: Any) -> None:
        if not isinstance(layer, keras.Layer):
            raise Error(f"OnDevice wraps a Keras layer: OnDevice(layer, device). Got {layer!r}.")
        stand_in = kwargs.pop("_stand_in", False)
        kwargs.setdefault("dtype", layer.dtype_policy)
        super().__init__(**kwargs | {"autocast": False})
        self.layer = layer
        self.wanted_device, self.device = _resolve(device, stand_in)
        self.supports_masking = layer.supports_masking
        self.supports_jit = False  # XLA would put the whole model on one device.
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True
        self._takes = set(inspect.signature(layer.call).parameters)
        self._bring_weights()

    def build(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the wrapped layer is built by its first call."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        with self._here():
            return self.layer(*args, **kwargs)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        with self._here():
            return self.layer(*args, **kwargs)

    def compute_output_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer.compute_output_shape(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        layer = keras.saving.serialize_keras_object(self.layer)
        return super().get_config() | {"layer": layer, "device": self.wanted_device}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "OnDevice":
        with tf.device(_resolve(config["device"], stand_in=True)[1]):
            layer = keras.saving.deserialize_keras_object(config["layer"])
        return cls(**config | {"layer": layer}, _stand_in=True)

    @contextlib.contextmanager
    def _here(self) -> Iterator[None]:
        was_built = self.layer.built
        with tf.device(self.device):
            yield
        if not was_built:
            self._bring_weights()

    def _bring_weights(self) -> None:
        for variable in self.layer.variables:
            internals.move(variable, self.device)
