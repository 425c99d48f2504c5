"""Making a plan fit its devices' memory: `--strategy=auto` and `batch_size=auto`."""

import gc
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfmgpu.distribute import join_cluster
from tfmgpu.errors import Error
from tfmgpu.log import log, quietly
from tfmgpu.models.objectives import objective_for
from tfmgpu.training.plan import Plan

_MARGIN = 0.1  # For fragmentation, evaluation, and batches that need more than the first.
_RESOLUTION = 1.05
_BATCHES_TO_SEE = 64
# Of the estimate. A GPU may do better than it, and says when it is full. A host that is full
# has its processes killed.
_REACH_ON_GPU, _REACH_ON_CPU = 2.0, 0.25


def split_if_needed(plan: Plan, batch_is_free: bool) -> Plan:
    """Split the layers if the model does not fit on one device, keeping the global batch."""
    if len(plan.devices) == 1 or join_cluster().size > 1:
        return plan
    factor = plan.estimate.largest_batch_factor
    if factor >= 1 or (batch_is_free and factor):
        return plan
    kept = {} if batch_is_free else {"global_batch_size": plan.record.global_batch_size}
    split = plan.changed("layer_split", **kept)
    try:
        if split.estimate.largest_batch_factor <= factor:
            return plan
    except Error:  # The model cannot be cut. If it runs out of memory, there will be advice.
        return plan
    log.info(
        "By the estimate the model does not fit on one device, so its layers are split, with the "
        "same result. --strategy=mirrored tries without."
    )
    return split


def with_largest_batch(plan: Plan) -> Plan:
    """Return the plan with the largest `batch_size` on which its devices can take a step."""
    unit, hparams = objective_for(plan.record.kind).unit, plan.hparams
    trial = plan.changed(global_batch_size=0)
    reach = _REACH_ON_GPU if "GPU" in plan.devices[0].upper() else _REACH_ON_CPU
    by_memory = reach * trial.estimate.largest_batch_factor * hparams.batch_size
    # More than a step's share of the data would be of no use.
    whole = hparams.global_batch_size or plan.record.steps_per_epoch * plan.record.global_batch_size
    most = max(1, int(min(by_memory, math.ceil(whole / plan.replicas) / (1 - _MARGIN))))
    log.info(f"Looking for the largest batch_size, up to {most:,} {unit}.")
    found = min(join_cluster().gather(largest(_step_tester(trial), most)))
    gc.collect()  # Frees the spare model.
    if not found:
        raise Error(
            f"No batch_size fits in memory.\n{trial.estimate}\n"
            "Try --strategy=layer_split on more GPUs, a smaller model, or optimizer=adafactor."
        )
    size = max(1, int(found * (1 - _MARGIN)))
    size -= size % 8 if size >= 64 else 0  # Tensor cores like multiples of 8.
    log.info(f"Chose batch_size={size}: {found:,} fits, and {_MARGIN:.0%} is left as a margin.")
    return plan.changed(batch_size=size)


def largest(fits: Callable[[int], bool], most: int) -> int:
    """Return nearly the largest size up to `most` that fits, or 0 if none does."""
    low, high, fall = most, most, 2
    while low and not fits(low):  # Each try compiles a step, so the falls grow quickly.
        low, high, fall = max(low // fall, int(low > 1)), low, fall**2
    while low and high > max(low + 1, low * _RESOLUTION):
        middle = max(math.isqrt(low * high), low + 1)
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _step_tester(plan: Plan) -> Callable[[int], bool]:
    """Return a test of sizes that trains a spare model, on this host alone."""
    strategy = plan.make_local_strategy()
    with strategy.scope():
        model = plan.build_model()

    def fits(size: int) -> bool:
        hparams = plan.hparams.copy().update({"batch_size": size})
        replicas = strategy.num_replicas_in_sync
        try:
            with quietly():
                batches = plan.problem.dataset(
                    "train", plan.data_dir, hparams, num_replicas=replicas
                )
        except Error:  # Too small for any example.
            return False
        try:
            # A new function keeps fixed shapes fixed, as they are in training.
            model.make_train_function(force=not model.step_hints.varying_shapes)
            for batch in _most_demanding(batches):
                model.train_function(iter([batch]))
            tf.test.experimental.sync_devices()
        except tf.errors.ResourceExhaustedError:
            return False
        return True

    return fits


def _most_demanding(batches: tf.data.Dataset) -> list[Any]:
    """Return one batch; or where shapes vary, the largest and the widest among the first."""
    if all(spec.shape.is_fully_defined() for spec in tf.nest.flatten(batches.element_spec)):
        return list(batches.take(1))
    seen = [(batch, tf.nest.flatten(batch)) for batch in batches.take(_BATCHES_TO_SEE)]
    return [
        max(seen, key=lambda one: sum(math.prod(t.shape[axis:]) for t in one[1]))[0]
        for axis in (0, 1)
    ]
