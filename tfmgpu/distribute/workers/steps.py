"""The steps of a worker: a pass over its own rows, then one exchange with the others."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import tensorflow as tf

from tfmgpu.distribute import batches, keras_internals, step, tf_internals
from tfmgpu.distribute.batches import Batch
from tfmgpu.distribute.hints import hints_of
from tfmgpu.distribute.passes import Outcome
from tfmgpu.distribute.share import Share
from tfmgpu.distribute.step import Logs
from tfmgpu.distribute.tf_internals import copies
from tfmgpu.distribute.tracing import Shards
from tfmgpu.distribute.workers import metrics, tf_runtime
from tfmgpu.distribute.workers.link import Hosts

# What a worker adds to a step: tensors by kind, and then by name or by a variable's position.
Part = dict[str, dict[str, Any]]
_SPARSE = {"rows", "indices"}  # The kinds that make up slices, and so have any length.


class Company(NamedTuple):
    """What the workers that share a batch must know, in order to work alike."""

    hosts: Hosts  # Those that have rows.
    complete: bool  # Whether every replica has some.
    in_pieces: bool  # Whether any has more than `rows_per_pass`.


class Step(step.Step):
    """Starts from the chief's weights, and explains an exchange that a lost worker broke."""

    def __call__(self, iterator: Any) -> Any:
        with self.strategy.team._explaining():
            return super().__call__(iterator)

    def _on_parts(self, shards: Shards) -> Any:
        self.strategy._check_start(self.model if self._built else None)
        return super()._on_parts(shards)

    def _run_in_scope(self, shards: Shards, *options: Hashable) -> Any:
        graph = tf.compat.v1.get_default_graph()
        if tf.inside_function() and graph.seed is not None:
            graph.seed += self.strategy.team.rank  # Or `tf.random` would draw alike on all.
        return super()._run_in_scope(shards, *options)

    def _build(self, shard: Batch) -> None:
        super()._build(shard if batches.count_rows(shard) else batches.with_a_row(shard))
        self.strategy._equalize(self.model)


class TestStep(Step, step.TestStep):
    """Updates the metrics, which every worker then holds in full."""

    def __init__(self, model: Any, strategy: Any) -> None:
        super().__init__(model, strategy)
        self._company: Company | None = None
        self._graphs: dict[Hashable, Any] = {}
        self._first_steps = 2  # In which tracing, or running eagerly, may create variables.
        with tf_internals.outside_any_scope(), tf.device(tf_internals.HOST):
            self._all_rows = tf.Variable(0.0, trainable=False)

    def execute(self, shards: Shards, *options: Hashable) -> Logs:
        strategy, team = self.strategy, self.strategy.team
        if options:  # A step that stays on this host.
            self._separate_metrics()
            with strategy.extended.among((team.rank,)):
                return super().execute(shards, *options)
        own = [batches.count_rows(shard) for shard in shards.values()]
        rows = team.gather(own, f"take a {self.method.replace('_', ' ')}")
        company = self._company_of(rows)
        self._all_rows.assign(sum(map(sum, rows)))
        self._separate_metrics()
        with strategy.extended.among(company.hosts):
            self._equalize_new_variables(shards, company)
            part = super().execute(shards, company) if team.rank in company.hosts else {}
        if len(company.hosts) < team.size:
            layouts = team._gather_bytes(tf_runtime.encode_specs(part))
            part = part or _nothing_like(tf_runtime.decode_specs(layouts[company.hosts[0]]))
        logs = self._call(self._combine, part)
        strategy._combined.add(self.model)
        return logs

    def run(self, shards: Shards, *options: Any) -> Any:
        if not isinstance(options[0], Company):
            return super().run(shards, *options)
        self._company = company = options[0]
        try:
            if self.is_custom:
                logs, weight = self.run_as_written(shards), 1 / len(company.hosts)
                return {"logs": {k: tf.cast(v, tf.float32) * weight for k, v in logs.items()}}
            return self._part(*self.passes(shards), company)
        finally:
            self._company = None

    def _company_of(self, rows: list[list[int]]) -> Company:
        hosts = tuple(host for host, own in enumerate(rows) if self.is_custom or any(own))
        complete = all(len(own) == len(self.replicas) and all(own) for own in rows)
        limit = hints_of(self.model).rows_per_pass
        return Company(hosts or (0,), complete, limit is not None and max(map(max, rows)) > limit)

    def _equalize_new_variables(self, shards: Shards, company: Company) -> None:
        if self._first_steps:
            self._first_steps -= 1
            if self.strategy.team.rank in company.hosts and not self.is_eager:
                self._traced.graph(shards, company)
            self.strategy._equalize(self.model, only_if_grown=True)

    def _part(self, outcomes: dict[int, Outcome], shares: dict[int, Share], _: Company) -> Part:
        logs, names = self.logs(outcomes, shares), self.model.get_metrics_result()
        return {"logs": {name: None if name in names else logs[name] for name in logs}}

    def _combine(self, part: Part) -> Logs:
        """Add up the parts and the metrics, act on the sums, and return the logs."""
        with self.strategy.scope():
            whole: dict[str, Any] = {"logs": part["logs"], "state": part.get("state", {})}
            whole["metrics"] = metrics.own_totals(self.model)
            leaves = tf.nest.flatten(whole)
            sums = iter(self.strategy._link.sum([leaf for leaf in leaves if leaf is not None]))
            filled = [None if leaf is None else next(sums) for leaf in leaves]
            whole = tf.nest.pack_sequence_as(whole, filled)
            metrics.assign(self.model, whole["metrics"])
            results = self.model.get_metrics_result()
            logs = {name: results.get(name, value) for name, value in whole["logs"].items()}
            return logs | self._learn(part | whole)

    def _learn(self, part: Part) -> Logs:
        return {}

    def _call(self, method: Callable[[Part], Any], part: Part) -> Any:
        """Return `method(part)`, as a graph unless the model runs eagerly."""
        if self.is_eager:
            return method(part)
        specs = {kind: {k: _spec(v, kind) for k, v in own.items()} for kind, own in part.items()}
        key = (method.__name__, *((kind, *own.items()) for kind, own in specs.items()))
        if key not in self._graphs:
            self._graphs[key] = tf.function(method, autograph=False).get_concrete_function(specs)
        return self._graphs[key](part)

    def _clear_metrics(self, _: Part) -> None:
        metrics.clear(self.model)

    def _separate_metrics(self) -> None:
        """Leave the totals so far to the chief, so that the next sum counts them once."""
        if self.model in self.strategy._combined:
            self.strategy._combined.remove(self.model)
            if not self.strategy.team.is_chief:
                self._call(self._clear_metrics, {})

    def _row_limit(self, shards: Shards) -> int | None:
        if self._company is None or self.is_eager:
            return super()._row_limit(shards)
        return hints_of(self.model).rows_per_pass if self._company.in_pieces else None

    def _rows_of_batch(self, own_rows: Any) -> Any:
        return own_rows if self._company is None else self._all_rows.read_value()

    def _over_hosts(self, count: tf.Tensor) -> tf.Tensor:
        return self.strategy._link.sum([count], self.strategy.extended.hosts)[0]


class TrainStep(TestStep, step.TrainStep):
    """The one train step, with its exchange continued across the workers."""

    def _part(
        self, outcomes: dict[int, Outcome], shares: dict[int, Share], company: Company
    ) -> Part:
        part = super()._part(outcomes, shares, company)
        own = {replica: outcome.gradients for replica, outcome in outcomes.items()}
        sums = self.strategy._exchange.sum(own, list(own), keep_sparse=True)
        part |= {"dense": {}, "rows": {}, "indices": {}, "state": self._state(shares, company)}
        for position, gradient in enumerate(next(iter(sums.values()))):
            if isinstance(gradient, tf.IndexedSlices):
                part["rows"][str(position)] = gradient.values
                part["indices"][str(position)] = gradient.indices
            elif gradient is not None:
                part["dense"][str(position)] = gradient
        return part

    def _state(self, shares: dict[int, Share], company: Company) -> dict[str, tf.Tensor]:
        """Return this worker's term of the common value of each variable that layers assigned."""
        written = set(map(id, self._written(shares, company.complete)))
        leads = self.strategy.team.rank == company.hosts[0]

        def term(values: tuple[tf.Variable, ...]) -> tf.Tensor:
            first = values[next(iter(shares))].read_value()
            if not first.dtype.is_floating:
                return first if leads else tf.zeros_like(first)
            return sum(values[r] * tf.cast(s.fraction, first.dtype) for r, s in shares.items())

        return {str(i): term(copies(v)) for i, v in enumerate(self._states()) if id(v) in written}

    def _states(self) -> list[Any]:
        variables = [*self.model.variables, self.strategy._seeds.state]
        return list(map(keras_internals.stored, variables))

    def _learn(self, part: Part) -> Logs:
        if self.is_custom:
            return {}
        states, weights = self._states(), self.model.trainable_weights
        for position, value in part["state"].items():
            for copy in copies(states[int(position)]):
                copy.assign(value)
        own = {int(position): gradient for position, gradient in part["dense"].items()}
        for position, rows in part["rows"].items():
            shape = tf.constant(list(weights[int(position)].shape))
            own[int(position)] = tf.IndexedSlices(rows, part["indices"][position], shape)
        positions = sorted(own)
        sums = self.strategy._sum_over_hosts([own[p] for p in positions], compress=True)
        by_position = dict(zip(positions, sums, strict=True))
        gradients = [by_position.get(position) for position in range(len(weights))]
        return self._update(dict.fromkeys(self.replicas, gradients))


class PredictStep(Step, step.PredictStep):
    """Gives every worker the predictions for all rows."""

    def on_shards(self, shards: Shards) -> Any:
        team = self.strategy.team
        rows = team.gather(sum(map(batches.count_rows, shards.values())), "predict a batch")
        with self.strategy.extended.among((team.rank,)):
            if not any(rows):
                return self.execute(shards)
            own = self.execute(shards) if rows[team.rank] else None
        parts = team._gather_bytes(_serialize(own))
        return step.join([_parse(part) for part, count in zip(parts, rows, strict=True) if count])


def _spec(tensor: tf.Tensor | None, kind: str) -> tf.TensorSpec | None:
    if tensor is None:
        return None
    return tf.TensorSpec(
        [None, *tensor.shape[1:]] if kind in _SPARSE else tensor.shape, tensor.dtype
    )


def _nothing_like(specs: Part) -> Part:
    """Return the part of a worker that has no rows."""
    part = tf.nest.map_structure(lambda spec: spec and tf.zeros(spec.shape, spec.dtype), specs)
    for kind in part.keys() & _SPARSE:
        part[kind] = {position: tensor[:0] for position, tensor in part[kind].items()}
    return part


def _serialize(outputs: Any) -> bytes:
    leaves = tf.nest.flatten(outputs, expand_composites=True)
    tensors = [tf.io.serialize_tensor(leaf) for leaf in leaves if leaf is not None]
    return tf.io.serialize_tensor(tf.stack([tf_runtime.encode_specs(outputs), *tensors])).numpy()


def _parse(message: bytes) -> Any:
    layout, *tensors = tf.io.parse_tensor(message, tf.string).numpy()
    specs, remaining = tf_runtime.decode_specs(layout), iter(tensors)
    leaves = [
        spec and tf.io.parse_tensor(next(remaining), spec.dtype)
        for spec in tf.nest.flatten(specs, expand_composites=True)
    ]
    return tf.nest.pack_sequence_as(specs, leaves, expand_composites=True)
