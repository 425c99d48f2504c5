"""Adam on TensorFlow's fused kernel."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfmgpu.optimizers.colocated import Colocated


@keras.saving.register_keras_serializable(package="tfmgpu")
class Adam(Colocated, keras.optimizers.Adam):
    """Keras's Adam, with each update in one pass over memory instead of a dozen.

    Sparse gradients and AMSGrad take Keras's own route, as the kernel computes another result.
    """

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        if self.amsgrad or isinstance(gradient, tf.IndexedSlices) or variable.dtype != tf.float32:
            super().update_step(gradient, variable, learning_rate)
            return
        index = self._get_variable_index(variable)
        step = tf.cast(self.iterations + 1, tf.float32)
        # The kernel takes 1 - beta_2 in float32, where Keras rounds after subtracting. That
        # scales the velocity by up to 1e-4, which these two factors cancel.
        drift = math.sqrt((1 - float(np.float32(self.beta_2))) / (1 - self.beta_2))
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].handle,
            v=self._velocities[index].handle,
            beta1_power=tf.pow(float(self.beta_1), step),
            beta2_power=tf.pow(float(self.beta_2), step),
            lr=tf.cast(learning_rate, tf.float32) * drift,
            beta1=float(self.beta_1),
            beta2=float(self.beta_2),
            epsilon=self.epsilon * drift,
            grad=tf.cast(gradient, tf.float32),
        )
