"""Tracing a function of shards as seldom as possible."""

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from tfmgpu.distribute.batches import Batch

Shards = dict[int, Batch]  # By replica; those without rows are left out.


class Traced:
    """Calls `function(shards, *options)` as a graph.

    The first shapes get a graph of their own. An axis that then changes becomes unknown on
    all replicas at once, where `tf.function` would trace again for each of them. With
    `varying_shapes` all axes are unknown from the start. Until a call on some shapes has
    succeeded, each runs in a `first_run()` block.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        varying_shapes: bool = False,
        first_run: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self._varying_shapes, self._first_run = varying_shapes, first_run
        self._function = tf.autograph.experimental.do_not_convert(function)
        self._graphs: dict[Hashable, list[tuple[list[Any], Any]]] = {}
        self._latest_specs: dict[str, list[Any]] = {}
        self._by_shapes: dict[Hashable, Any] = {}

    def __call__(self, shards: Shards, *options: Hashable) -> Any:
        tensors = _tensors(shards)
        key = (_layout(shards), options, tuple(shards), *(tuple(t.shape) for t in tensors))
        if key in self._by_shapes:
            return self._by_shapes[key](*tensors)
        graph = self.graph(shards, *options)
        with self._first_run():
            result = graph(*tensors)
        self._by_shapes[key] = graph
        return result

    def graph(self, shards: Shards, *options: Hashable) -> Any:
        """Return the graph for these arguments, tracing it if none fits."""
        layout = _layout(shards)
        specs = [tf.type_spec_from_value(tensor) for tensor in _tensors(shards)]
        if self._varying_shapes:
            specs = [_of_any_size(spec) for spec in specs]
        graphs = self._graphs.setdefault((layout, options, tuple(shards)), [])
        for known, graph in graphs:
            if all(spec.is_subtype_of(other) for spec, other in zip(specs, known, strict=True)):
                return graph
        if layout in self._latest_specs:
            specs = _generalize(specs, self._latest_specs[layout], len(specs) // len(shards))
        self._latest_specs[layout] = specs
        # The graph must not keep this batch alive.
        present = tf.nest.map_structure(lambda leaf: leaf is not None, shards)

        def on_tensors(*tensors: Any) -> Any:
            remaining = iter(tensors)
            filled = [next(remaining) if there else None for there in tf.nest.flatten(present)]
            return self._function(tf.nest.pack_sequence_as(present, filled), *options)

        with _without_collecting():
            graph = tf.function(on_tensors, autograph=False).get_concrete_function(*specs)
        graphs.append((specs, graph))
        return graph


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Nearly all that a trace makes is kept, so Python's search for garbage only slows it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _generalize(specs: list[Any], earlier: list[Any], width: int) -> list[Any]:
    """Return specs that cover both lists, each of which has `width` entries a replica."""
    if [spec.shape[:1] for spec in specs] == [spec.shape[:1] for spec in earlier]:
        pairs = zip(specs, earlier, strict=True)
        return [spec.most_specific_common_supertype([other]) for spec, other in pairs]
    seen = specs + earlier
    common = [seen[i].most_specific_common_supertype(seen[i::width]) for i in range(width)]
    return common * (len(specs) // width)


def _of_any_size(spec: Any) -> Any:
    shape = [None] * spec.shape.rank
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


def _tensors(shards: Shards) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(shards) if leaf is not None]


def _layout(shards: Shards) -> str:
    return str(tf.nest.map_structure(_kind, next(iter(shards.values()))))


def _kind(leaf: Any) -> str:
    return "None" if leaf is None else f"{type(leaf).__name__} {leaf.dtype.name} {leaf.shape.rank}"
