"""The forward and backward pass of a split model, micro-batch by micro-batch."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tfmgpu.distribute import batches, keras_internals, tf_internals
from tfmgpu.distribute.batches import Batch
from tfmgpu.distribute.passes import Outcome, Pass
from tfmgpu.distribute.share import Share
from tfmgpu.distribute.split import calls, recompute, schedule
from tfmgpu.distribute.split.schedule import Sweep
from tfmgpu.optimizers import flow, internals
from tfmgpu.optimizers.gradients import colocated_gradients


@dataclasses.dataclass
class _Forward:
    """What one micro-batch's forward pass has left."""

    sweep: Sweep
    segment_starts: list[int]
    objective: tf.Tensor
    logs: dict[str, Any]
    fraction: Any


@dataclasses.dataclass
class Pipeline(Pass):
    """A pass whose backward ops run beside their forward ops.

    The micro-batches are unrolled, as the iterations of a loop could not overlap.

    Attributes:
        sums: Where `rows_per_pass` adds each weight's gradients up, by the weight's position. As
            results of the loop over passes, they would all travel through that loop's device.
    """

    micro_batches: int = 1
    sums: dict[int, tf.Variable] = dataclasses.field(default_factory=dict)

    def _run(self, batch: Batch, share: Share, differentiate: bool) -> Outcome:
        if tf.executing_eagerly():
            return super()._run(batch, share, differentiate)
        start = flow.mark()
        with flow.placing_afterwards(self.strategy.devices[0]):
            passes = [self._forward(*piece) for piece in self._pieces(batch, share)]
        schedule.take_turns([forward.sweep for forward in passes])
        variables = self.model.trainable_weights if differentiate else []
        gradients = self._backward(passes, variables) if variables else []
        flow.keep_loops_local(flow.ops_since(start))
        return Outcome(gradients, self._logs(passes))

    def _in_pieces(self, shard: Batch, share: Share, pieces: batches.Count) -> Outcome:
        gradients, logs = super()._in_pieces(shard, share, pieces)
        for position, total in self.sums.items():
            with tf.device(total.device):
                gradients[position] = total.read_value()
                total.assign(tf.zeros_like(gradients[position]))
        return Outcome(gradients, logs)

    def _apart(self, batch: Batch, share: Share, totals: tf.Tensor | None) -> Outcome:
        gradients, logs = super()._apart(batch, share, totals)
        for position, gradient in enumerate(gradients):
            if isinstance(gradient, tf.Tensor):
                if position not in self.sums:
                    weight = keras_internals.stored(self.model.trainable_weights[position])
                    with (
                        tf.init_scope(),
                        tf.device(weight.device),
                        tf_internals.outside_any_scope(),
                    ):
                        self.sums[position] = tf.Variable(tf.zeros_like(weight), trainable=False)
                self.sums[position].assign_add(gradient, read_value=False)
                gradients[position] = None
        return Outcome(gradients, logs)

    def _denominators(self, batch: Batch) -> tf.Tensor:
        return Pass(self.model, self.strategy, self.training, False, None)._denominators(batch)

    def _pieces(self, batch: Batch, share: Share) -> Iterator[tuple[Batch, Share, Any]]:
        """Yield each micro-batch, its share of the global batch, and its fraction of `batch`."""
        if self.micro_batches == 1:
            yield batch, share, 1.0
            return
        graph = tf.compat.v1.get_default_graph()
        seeds = keras_internals.seed_states(self.model)
        first_seeds = [tf.identity(seed.value) for seed in seeds]
        counts: list[list[tf.Tensor]] = []
        for index in range(self.micro_batches):
            piece = batches.shard(batch, index, self.micro_batches)
            fraction = batches.count_rows(piece) / batches.count_rows(batch)
            fraction = tf.cast(fraction, tf.float32) if tf.is_tensor(fraction) else fraction
            counts.append([])

            def total(count: tf.Tensor, fraction: Any = fraction) -> tf.Tensor:
                if tf.compat.v1.get_default_graph() is not graph:  # In a branch or a function.
                    return count / (share.fraction * fraction)
                counts[-1].append(tf.identity(count))
                return counts[-1][-1]

            # Seeds advance once a step, so that their state does not depend on the split.
            for seed, value in zip(seeds, first_seeds, strict=True) if index else ():
                seed.assign(value)
            stream = share.stream * self.micro_batches + index
            part = dataclasses.replace(
                share, fraction=share.fraction * fraction, total=total, stream=stream
            )
            yield piece, part, fraction
        # Only now are all counts known. Each loss has read its own, and gets the sum instead.
        for stand_ins in zip(*counts, strict=True):
            whole = share.total(tf.add_n([count.op.inputs[0] for count in stand_ins]))
            for count in stand_ins:
                internals.replace_input(count.op, 0, tf.stop_gradient(whole))

    def _forward(self, batch: Batch, share: Share, fraction: Any) -> _Forward:
        model, start = self.model, flow.mark()
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        with share.active(), calls.managed(model) as recording:
            y_pred, loss = keras_internals.forward(model, x, y, weights, self.training)
            objective = self._objective(loss, share) if self.training else loss
            keras_internals.track_loss(model, loss, batches.count_rows(batch))
            logs = model.compute_metrics(x, y, y_pred, sample_weight=weights)
        ops = flow.ops_since(start)[: max(recording.end - start, 0)]
        starts = [position - start for position in recompute.segment_starts(recording.calls)]
        return _Forward(Sweep(ops, _tensors(y_pred)), starts, objective, logs, fraction)

    def _backward(self, passes: list[_Forward], variables: list[keras.Variable]) -> list[Any]:
        sweeps, sums = [], [None] * len(variables)
        for forward in passes:
            start = flow.mark()
            gradients = colocated_gradients(forward.objective, variables)
            sums = [_add(*terms) for terms in zip(variables, sums, gradients, strict=True)]
            sweeps.append(Sweep(flow.ops_since(start), _tensors(sums)))
        schedule.take_turns(sweeps)
        for forward, backward in zip(passes, sweeps, strict=True):
            if self.strategy.recompute:
                recompute.recompute(forward.sweep.ops, forward.segment_starts, backward.ops)
        return sums

    def _logs(self, passes: list[_Forward]) -> dict[str, Any]:
        if len(passes) == 1:
            return passes[0].logs
        return {
            name: tf.add_n([tf.cast(p.logs[name], tf.float32) * p.fraction for p in passes])
            for name in passes[0].logs
        }


def _add(variable: keras.Variable, total: Any, term: Any) -> Any:
    if total is None:
        return term
    with tf.device(internals.device_of(variable)):
        if isinstance(term, tf.IndexedSlices):  # Optimizers tell them from their dense sum.
            values = tf.concat([total.values, term.values], 0)
            indices = tf.concat([total.indices, term.indices], 0)
            return tf.IndexedSlices(values, indices, term.dense_shape)
        return total + term


def _tensors(structure: Any) -> list[tf.Tensor]:
    return list(filter(tf.is_symbolic_tensor, tf.nest.flatten(structure, expand_composites=True)))
