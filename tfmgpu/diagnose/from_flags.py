"""Diagnoses of the training that the trainer's flags describe."""

import keras

from tfmgpu.diagnose.verification import Verification, verify
from tfmgpu.errors import require_int
from tfmgpu.training.options import TrainOptions
from tfmgpu.training.plan import trial_plan


def verify_training(options: TrainOptions, steps: int) -> Verification:
    """Verify the model, data and strategy that `train` would use. Nothing is saved."""
    require_int("--steps", steps)
    with trial_plan(options) as plan:
        # `verify` can switch off Keras's own random layers, but not a model's own dropout.
        for name, value in plan.hparams.values().items():
            if "dropout" in name and isinstance(value, float):
                plan.hparams.set_hparam(name, 0.0)
        plan.hparams.precision = "float32"
        keras.utils.set_random_seed(plan.record.random_seed)
        strategy = plan.make_strategy()
        return verify(plan.build_model, plan.batches(), steps=steps, strategy=strategy)
