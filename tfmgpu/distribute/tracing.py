"""Tracing a function of shards as seldom as possible."""

from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from tfmgpu.distribute.batches import Batch

Shards = dict[int, Batch]  # By replica; those without rows are left out.


class Traced:
    """Calls `function(shards, *options)` as a graph.

    The first shapes get a graph of their own. An axis that then changes becomes unknown on
    all replicas at once, where `tf.function` would trace again for each of them.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = tf.autograph.experimental.do_not_convert(function)
        self._graphs: dict[Hashable, list[tuple[list[Any], Any]]] = {}
        self._by_shapes: dict[Hashable, Any] = {}

    def __call__(self, shards: Shards, *options: Hashable) -> Any:
        leaves = tf.nest.flatten(shards)
        layout = str(tf.nest.map_structure(_kind, next(iter(shards.values()))))
        family = (tuple(shards), layout, options)
        key = (family, *(tuple(leaf.shape) for leaf in leaves if leaf is not None))
        if key not in self._by_shapes:
            self._by_shapes[key] = self._graph_for(shards, options, family)
        return self._by_shapes[key](*(leaf for leaf in leaves if leaf is not None))

    def _graph_for(self, shards: Shards, options: tuple[Hashable, ...], family: Hashable) -> Any:
        leaves = tf.nest.flatten(shards)
        specs = [tf.type_spec_from_value(leaf) for leaf in leaves if leaf is not None]
        graphs = self._graphs.setdefault(family, [])
        for known, graph in graphs:
            if all(spec.is_subtype_of(other) for spec, other in zip(specs, known, strict=True)):
                return graph
        if graphs:
            seen, width = specs + graphs[-1][0], len(specs) // len(shards)
            specs = [seen[i].most_specific_common_supertype(seen[i::width]) for i in range(width)]
            specs *= len(shards)
        # The graph must not keep this batch alive.
        present = tf.nest.map_structure(lambda leaf: leaf is not None, shards)

        def on_tensors(*tensors: Any) -> Any:
            remaining = iter(tensors)
            filled = [next(remaining) if there else None for there in tf.nest.flatten(present)]
            return self._function(tf.nest.pack_sequence_as(present, filled), *options)

        graph = tf.function(on_tensors, autograph=False).get_concrete_function(*specs)
        graphs.append((specs, graph))
        return graph


def _kind(leaf: Any) -> str:
    return "None" if leaf is None else f"{type(leaf).__name__} {leaf.dtype.name} {leaf.shape.rank}"
