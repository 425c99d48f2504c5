"""The steps behind `fit`, `evaluate` and `predict`, and behind the trainer."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfmgpu.distribute import batches, keras_internals, tf_internals
from tfmgpu.distribute.batches import Batch
from tfmgpu.distribute.hints import hints_of
from tfmgpu.distribute.passes import Outcome, Pass
from tfmgpu.distribute.share import Share
from tfmgpu.distribute.split.usage import advice_on_memory
from tfmgpu.distribute.tracing import Shards, Traced

Logs = dict[str, Any]
Gradients = dict[int, list[Any]]  # By replica, in the order of the trainable weights.


class Step:
    """Cuts each batch into shards and hands them to `run`, which is traced."""

    method: str  # The Keras method that this step stands in for.

    def __init__(self, model: keras.Model, strategy: Any) -> None:
        self.model = model
        self.strategy = strategy
        self.replicas = tuple(range(len(strategy.extended.worker_devices)))
        self.is_custom = keras_internals.overrides(model, self.method)
        self._trace_anew()
        self._built = False

    def __call__(self, iterator: Iterator[Batch]) -> Any:
        """Take up to `steps_per_execution` steps, and return the last one's logs."""
        logs = self.on_batch(next(iterator))
        for batch in itertools.islice(iterator, self.model.steps_per_execution - 1):
            logs = self.on_batch(batch)
        return logs

    def on_batch(self, batch: Batch) -> Any:
        """Take one step on a global or an already distributed batch."""
        parts = batches.to_shards(batch, self.strategy)
        with advice_on_memory(self.model, parts, training=self.method == "train_step"):
            return self._on_parts(dict(enumerate(parts)))

    def _on_parts(self, shards: Shards) -> Any:
        if not self._built:
            self._build(shards[0])
        if len(shards) > 1 and not self.is_custom:
            # Layers and losses need not cope with zero rows: such a replica sits the pass out.
            shards = {r: s for r, s in shards.items() if batches.count_rows(s)} or {0: shards[0]}
        return self.on_shards(shards)

    def _build(self, shard: Batch) -> None:
        # What cannot be built from shapes alone, such as a model without `call`, is built
        # while it is traced, as on one device. A real mistake comes up again there.
        with self.strategy.scope(), contextlib.suppress(Exception):
            keras_internals.build(self.model, shard, with_loss=self.method != "predict_step")
        self.strategy._check(self.model)
        self._built = True

    def on_shards(self, shards: Shards) -> Any:
        """Take one step. This is the place for decisions that are not part of the graph."""
        return self.execute(shards)

    def execute(self, shards: Shards, *options: Hashable) -> Any:
        """Call `run(shards, *options)`, as a graph unless the model runs eagerly."""
        if self.is_eager:
            return self._run_in_scope(shards, *options)
        with self.strategy._watched():
            return self._traced(shards, *options)

    def run(self, shards: Shards, *options: Any) -> Any:
        """The step itself, in cross-replica context."""
        raise NotImplementedError

    @property
    def is_eager(self) -> bool:
        return self.model.run_eagerly or tf.config.functions_run_eagerly()

    @functools.cached_property
    def jit_compile(self) -> bool:
        training = self.method == "train_step"
        return not self.is_eager and self.strategy._wants_xla(self.model, training)

    def _trace_anew(self) -> None:
        varying = hints_of(self.model).varying_shapes and self.method != "predict_step"
        self._traced = Traced(self._run_in_scope, varying)

    def _run_in_scope(self, shards: Shards, *options: Hashable) -> Any:
        with self.strategy.scope():
            return self.run(shards, *options)


class TestStep(Step):
    """Updates the metrics from one batch."""

    method = "test_step"
    training = False

    def __init__(self, model: keras.Model, strategy: Any) -> None:
        super().__init__(model, strategy)
        self._summed: frozenset[int] | None = None
        self._scalar_terms = 0
        self._undecided_steps = 0  # Since a scalar term was zero, and so could be mean or sum.

    def on_shards(self, shards: Shards) -> Logs:
        self.strategy._before_inference(self.model)
        return self.execute(shards)

    def execute(self, shards: Shards, *options: Hashable) -> Logs:
        if self._summed is None and self._splits_batches() and not self.is_custom:
            self._find_summed_terms(shards, options)
        elif self._undecided_steps:
            self._undecided_steps += 1
            if self._undecided_steps.bit_count() == 1:  # Ever more seldom.
                self._find_summed_terms(shards, options)
        return super().execute(shards, *options)

    def run(self, shards: Shards, *options: Any) -> Logs:
        if self.is_custom:
            return self.run_as_written(shards)
        return self.logs(*self.passes(shards))

    def run_as_written(self, shards: Shards) -> Logs:
        """Run the model's own step on each replica, as TensorFlow's strategy does."""
        method = getattr(self.model, self.method)
        results = self.strategy.extended.run_together(list(shards), lambda r: method(shards[r]))
        if len(results) == 1:
            return results[0]
        return tf.nest.map_structure(lambda *values: tf.reduce_mean(values, axis=0), *results)

    def passes(self, shards: Shards) -> tuple[dict[int, Outcome], dict[int, Share]]:
        """Run the model on shards that make up one batch, each weighted by its true share."""
        shares = self._shares(shards)
        run = self._pass(self._row_limit(shards))
        has_company = not self._is_whole(shards)
        outcomes = self.strategy.extended.run_together(
            list(shards), lambda replica: run(shards[replica], shares[replica], has_company)
        )
        self._scalar_terms = len(next(iter(shares.values())).scalars)
        return dict(zip(shards, outcomes, strict=True)), shares

    def logs(self, outcomes: dict[int, Outcome], shares: dict[int, Share]) -> Logs:
        """Return the metrics over all replicas, and the mean of whatever else was logged."""
        results = self.model.get_metrics_result()

        def mean(name: str) -> tf.Tensor:
            values = {r: tf.cast(outcome.logs[name], tf.float32) for r, outcome in outcomes.items()}
            return tf.add_n([value * shares[r].fraction for r, value in values.items()])

        names = next(iter(outcomes.values())).logs
        return {name: results[name] if name in results else mean(name) for name in names}

    def _pass(self, rows_per_pass: int | None) -> Pass:
        return Pass(self.model, self.strategy, self.training, self.jit_compile, rows_per_pass)

    def _splits_batches(self) -> bool:
        return self.strategy.extended.all_replicas > 1 or bool(hints_of(self.model).rows_per_pass)

    def _is_whole(self, shards: Shards) -> bool:
        return len(shards) == len(self.strategy.extended.hosts) == 1

    def _rows_of_batch(self, own_rows: Any) -> Any:
        """Return the number of rows on all workers that share the batch."""
        return own_rows

    def _over_hosts(self, count: tf.Tensor) -> tf.Tensor:
        """Return the sum of `count` over all workers that share the batch."""
        return count

    def _find_summed_terms(self, shards: Shards, options: tuple[Hashable, ...]) -> None:
        if not self.is_eager:  # The trace shows whether there is anything to find.
            self._traced.graph(shards, *options)
            regularizers = sum(v.regularizer is not None for v in self.model.trainable_weights)
            if self._scalar_terms <= regularizers:
                self._summed = frozenset()
                return
        run = Pass(self.model, self.strategy, self.training, jit_compile=False, rows_per_pass=None)
        replica = next(iter(shards))
        known = self._summed or frozenset()
        found, undecided = run.find_summed_terms(shards[replica], replica)
        self._summed = known | found
        self._undecided_steps = max(1, self._undecided_steps) if undecided else 0
        if self._summed != known:
            self._trace_anew()

    def _row_limit(self, shards: Shards) -> int | None:
        """Return `rows_per_pass` if any shard may exceed it: all replicas must work alike."""
        limit = hints_of(self.model).rows_per_pass
        if limit is None or self.is_eager:
            return None
        counts = map(batches.count_rows, shards.values())
        return None if all(isinstance(rows, int) and rows <= limit for rows in counts) else limit

    def _shares(self, shards: Shards) -> dict[int, Share]:
        summed = self._summed or frozenset()
        first = self.strategy.extended.first_replica
        if self._is_whole(shards):
            return {replica: Share(stream=first + replica, summed=summed) for replica in shards}
        graph = tf.compat.v1.get_default_graph()
        rows = {}
        for replica, shard in shards.items():
            with tf.device(self.strategy.devices[replica]):
                count = batches.count_rows(shard)
                rows[replica] = count if isinstance(count, int) else tf.cast(count, tf.float32)
        all_rows = self._rows_of_batch(sum(rows.values()))

        def add_up(strategy: Any, counts: Any) -> tf.Tensor:
            return self._over_hosts(tf.add_n(list(strategy.experimental_local_results(counts))))

        def share(replica: int) -> Share:
            fraction = rows[replica] / all_rows

            def total(count: tf.Tensor) -> tf.Tensor:
                if tf.compat.v1.get_default_graph() is not graph:
                    return count / fraction  # Replicas cannot meet inside a branch or function.
                return tf.distribute.get_replica_context().merge_call(add_up, (tf.identity(count),))

            return Share(fraction, total, first + replica, summed)

        return {replica: share(replica) for replica in shards}


class TrainStep(TestStep):
    """The one train step. A strategy may replace any of its stages: gradients, exchange, apply."""

    method = "train_step"
    training = True

    def __init__(self, model: keras.Model, strategy: Any) -> None:
        super().__init__(model, strategy)
        strategy._reseed()
        self._build_optimizer()  # Now if possible: a callback may be about to load its state.

    def on_shards(self, shards: Shards) -> Logs:
        return self.execute(shards)

    def run(self, shards: Shards, *options: Any) -> Logs:
        if self.is_custom:
            return self.run_as_written(shards)
        outcomes, shares, extra_logs = self.train(shards, self.replicas)
        return self.logs(outcomes, shares) | extra_logs

    def train(
        self, shards: Shards, group: Sequence[int]
    ) -> tuple[dict[int, Outcome], dict[int, Share], Logs]:
        """Take one optimizer step on the replicas of `group`, which stay equal to each other."""
        outcomes, shares = self.gradients(shards)
        gradients = self.exchange({r: o.gradients for r, o in outcomes.items()}, group)
        self._equalize_state(shares, group)
        return outcomes, shares, self._update(gradients)

    def gradients(self, shards: Shards) -> tuple[dict[int, Outcome], dict[int, Share]]:
        """Stage 1: each replica's part of the batch's gradients."""
        return self.passes(shards)

    def exchange(self, gradients: Gradients, group: Sequence[int]) -> Gradients:
        """Stage 2: the batch's gradients, on every replica of the group."""
        keep_sparse = _tells_slices_apart(self.model.optimizer)
        return self.strategy._exchange.sum(gradients, group, compress=True, keep_sparse=keep_sparse)

    def apply(self, gradients: Gradients) -> None:
        """Stage 3: each replica runs the unchanged optimizer, clipping and all, on its copy."""
        variables = self.model.trainable_weights
        if not variables:
            warnings.warn("The model does not have any trainable weights.", stacklevel=1)
            return
        for replica, values in gradients.items():
            with self.strategy.extended.alone(replica):
                self.model.optimizer.apply_gradients(zip(values, variables, strict=True))

    def _update(self, gradients: Gradients) -> Logs:
        """Apply the gradients, and return what is logged about them."""
        logs = {}
        if hints_of(self.model).report_gradient_norm:
            first = next(iter(gradients))
            with self.strategy.extended.alone(first):
                logs["gradient_norm"] = self._norm(gradients[first])
        self.apply(gradients)
        return logs

    def _build(self, shard: Batch) -> None:
        super()._build(shard)
        self._build_optimizer()

    def _build_optimizer(self) -> None:
        optimizer = self.model.optimizer
        if optimizer is not None and not optimizer.built and keras_internals.is_built(self.model):
            with self.strategy.scope():
                optimizer.build(self.model.trainable_variables)

    def _norm(self, gradients: list[Any]) -> tf.Tensor:
        dense = [tf.convert_to_tensor(gradient) for gradient in gradients if gradient is not None]
        norm = tf.linalg.global_norm([tf.cast(gradient, tf.float32) for gradient in dense])
        return norm / self.model.optimizer.scale_loss(tf.ones([]))

    def _written(self, shares: dict[int, Share], all_ran: bool) -> list[tf.Variable]:
        """Return the variables that layers assigned, and that replicas may now disagree on."""
        skipped = {id(variable) for variable in self.model.metrics_variables}
        if all_ran:  # Then all have advanced their seeds alike.
            skipped.update(map(id, keras_internals.seed_states(self.model)))
        written = next(iter(shares.values())).written
        states = [keras_internals.stored(v) for key, v in written.items() if key not in skipped]
        return list(filter(tf_internals.is_mirrored, states))

    def _equalize_state(self, shares: dict[int, Share], group: Sequence[int]) -> None:
        """Give the group one value of what layers assigned, such as moving statistics."""
        if len(group) == 1:
            return
        first = next(iter(shares))
        mirrored = list(map(tf_internals.copies, self._written(shares, len(shares) == len(group))))
        floats = [copies for copies in mirrored if copies[0].dtype.is_floating]
        weighted = {}
        for replica, share in shares.items():
            with tf.device(self.strategy.devices[replica]):
                weighted[replica] = [
                    copies[replica] * tf.cast(share.fraction, copies[0].dtype) for copies in floats
                ]
        for replica, means in self.strategy._exchange.sum(weighted, group).items():
            with tf.device(self.strategy.devices[replica]):
                for copies, mean in zip(floats, means, strict=True):
                    copies[replica].assign(mean)
                for copies in mirrored:
                    if not copies[0].dtype.is_floating and replica != first:
                        copies[replica].assign(copies[first])


class PredictStep(Step):
    """Returns the predictions for a list of batches, in order."""

    method = "predict_step"

    def __init__(self, model: keras.Model, strategy: Any) -> None:
        super().__init__(model, strategy)
        self.is_custom = False  # It has no replicas to wait for, so it needs no empty shards.

    def __call__(self, batches: Any) -> Any:
        self.strategy._before_inference(self.model)
        return join([self.on_batch(batch) for batch in batches])

    def run(self, shards: Shards, *options: Any) -> Any:
        def predict(replica: int) -> Any:
            step = self.model.predict_step
            if self.jit_compile:
                step = tf.function(
                    lambda shard: self.model.predict_step(shard), jit_compile=True, autograph=False
                )
            return step(shards[replica])

        return join(self.strategy.extended.run_together(list(shards), predict))


def _tells_slices_apart(optimizer: keras.Optimizer) -> bool:
    """Return whether adding up the repeated rows of a sparse gradient could change the update.

    Keras squares and clips each occurrence of an embedding row on its own.
    """
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if optimizer.gradient_accumulation_steps:
        return False
    clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
    return bool(clips) or type(optimizer).update_step is not keras.optimizers.SGD.update_step


def join(outputs: list[Any]) -> Any:
    """Return the predictions for consecutive rows as one."""
    if len(outputs) == 1:
        return outputs[0]
    return keras.tree.map_structure(lambda *parts: keras_internals.concat(list(parts)), *outputs)
