"""Edits to a traced step that change when its ops run, and nothing else."""

import collections
import itertools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tfmgpu.distribute.split import private, sizes
from tfmgpu.distribute.split.calls import Call
from tfmgpu.distribute.split.partition import segment_length
from tfmgpu.optimizers import internals

Ops = Sequence[tf.Operation]
_ONLY_READ = ("ReadVariableOp", "ResourceGather", "VariableShape", "Assert", "CudnnRNN")


def take_turns(micro_batches: Sequence[Ops]) -> None:
    """Make each stage finish one micro-batch before it starts the next.

    Left alone, a device would work on all at once, and the next would wait as long as without.
    """
    for earlier, later in itertools.pairwise(map(_stages, micro_batches)):
        finished = collections.defaultdict(dict)
        for op, stage in earlier.items():
            for tensor in filter(_is_array, op.inputs):
                if earlier.get(tensor.op, stage) != stage:
                    finished[earlier[tensor.op]][tensor.op] = None
            if not any(tensor.consumers() for tensor in op.outputs):
                continue
        gates = {}
        for stage, ops in finished.items():
            with tf.device(stage[0]), tf.control_dependencies(list(ops)):
                gates[stage] = tf.no_op("turn")
        for op, stage in later.items():
            arrives = any(later.get(t.op) != stage for t in op.inputs if _is_array(t))
            if arrives and stage in gates and op.type not in sizes.READS_SHAPE:
                private.run_after(op, gates[stage])
