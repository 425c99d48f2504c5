"""Synchronous data parallelism over several hosts."""

import dataclasses
import itertools
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfmgpu.devices import best_precision, gpu_ids, training_devices
from tfmgpu.devices.hardware import common_precision
from tfmgpu.distribute import batches, checksums, keras_internals, nccl, step, tf_internals
from tfmgpu.distribute.exchange import Exchange
from tfmgpu.distribute.hints import hints_of
from tfmgpu.distribute.mirrored import MirroredStrategy
from tfmgpu.distribute.tf_internals import copies
from tfmgpu.distribute.workers import metrics, steps, tf_runtime, timing
from tfmgpu.distribute.workers.team import join_cluster
from tfmgpu.errors import Error
from tfmgpu.log import log

_COMPARING = "compare the replicas"
_numbers = itertools.count()


class MultiWorkerMirroredStrategy(MirroredStrategy):
    """`MirroredStrategy` over the workers of a cluster, which all run the same program.

    Create it before any tensor, model or dataset. The cluster comes from TF_CONFIG, Slurm or
    mpiexec; outside one, the strategy trains on this host alone.

    Args:
        devices: This worker's devices, as for `MirroredStrategy`, whose other options apply too.
        communication: What carries tensors between workers: "ring" (gRPC), "nccl", or "auto",
            which is NCCL where all workers have GPUs of their own.

    Attributes:
        team: The workers, with `rank`, `size` and `is_chief`.
        best_precision: The fastest type that the devices of all workers have.
    """

    _extended_class = tf_runtime.Extended
    _cluster_class: str | None = None
    _cluster_steps: dict[str, type[step.Step]] = {
        "train": steps.TrainStep,
        "test": steps.TestStep,
        "predict": steps.PredictStep,
    }

    def __init__(
        self,
        devices: int | Sequence[str] | None = None,
        *,
        communication: str = "auto",
        jit_compile: bool | str = "auto",
        gradient_dtype: str | None = None,
        prefetch_buffer: int = 2,
    ) -> None:
        super().__init__(
            self._join(devices, communication),
            jit_compile=jit_compile,
            gradient_dtype=gradient_dtype,
            prefetch_buffer=prefetch_buffer,
        )
        self.team.agree({"jit_compile": jit_compile, "gradient_dtype": gradient_dtype})

    def _join(self, devices: int | Sequence[str] | None, communication: str) -> list[str]:
        """Meet the other workers, open this strategy's link, and return this one's devices."""
        if communication not in ("auto", "ring", "nccl"):
            raise Error(f'communication must be "auto", "ring" or "nccl", got {communication!r}.')
        self.team = team = join_cluster()
        names = training_devices(devices)
        kinds = [tf.DeviceSpec.from_string(name).device_type for name in names]
        team.agree({"strategy": type(self).__name__, "devices": kinds, "link": communication})
        precisions = set(team.gather(best_precision(names)))
        self.best_precision = common_precision(precisions, on_gpus="CPU" not in kinds)
        # NCCL refuses two workers on one GPU.
        gpus = team.gather(gpu_ids(names[:1]))
        allowed = all(gpus) and len({own[0] for own in gpus}) == team.size
        if communication == "nccl" and not allowed:
            raise Error('communication="nccl" needs a GPU for each worker. Use "ring" or "auto".')
        if communication == "auto":
            communication = "nccl" if allowed and all(team.gather(nccl.is_enabled())) else "ring"
        gpu = names[0] if communication == "nccl" else None
        self._link = team._link(f"strategy {team.gather(next(_numbers))[0]}", gpu)
        if gpu and team.size > 1:
            nccl.probe("NCCL between the workers", self._sum_is_right, nccl.ADVICE_BETWEEN_HOSTS)
        self._combined: weakref.WeakSet[keras.Model] = weakref.WeakSet()  # See metrics.py.
        self._equalized: weakref.WeakKeyDictionary[keras.Model, int] = weakref.WeakKeyDictionary()
        self._first_batches: list[int] | None = None  # Fingerprints, until they are compared.
        if team.size > 1:
            self._steps = self._cluster_steps
        return names

    def _sum_is_right(self) -> bool:
        (total,) = self._link.sum([tf.constant(nccl.probe_values(self.team.rank))])
        return np.array_equal(total, sum(map(nccl.probe_values, range(self.team.size))))

    def _make_exchange(self, gradient_dtype: str | None) -> Exchange:
        """Between hosts, only the link between them is worth rounding the gradients for."""
        return super()._make_exchange(gradient_dtype if self.team.size == 1 else None)

    def distribute_datasets_from_function(
        self,
        dataset_fn: Callable[[tf.distribute.InputContext], tf.data.Dataset],
        options: tf.distribute.InputOptions | None = None,
    ) -> tf.distribute.DistributedDataset:
        """Feed this worker's devices, in turn, the batches of `dataset_fn(context)`.

        Workers whose input ends early sit the remaining steps out.
        """
        distributed = super().distribute_datasets_from_function(dataset_fn, options)
        lengths = self.team.gather(int(distributed.cardinality), "distribute a dataset")
        if set(lengths) != {int(tf.data.INFINITE_CARDINALITY)}:
            tf_runtime.run_until_all_end(distributed)
        return distributed

    def combine_metrics(self, model: keras.Model) -> None:
        if self.team.size > 1 and model not in self._combined:
            self.team.gather(None, "add up the metrics")
            with self.team._explaining():
                metrics.assign(model, self._link.sum(metrics.own_totals(model)))
            self._combined.add(model)

    def _expect_batches(self, count: int | None) -> None:
        self.team.agree({"number of batches": count})
        self._first_batches = []

    def _feed(self, dataset: Any, prefetched: bool) -> Any:
        if self.team.size > 1 and isinstance(dataset, tf.data.Dataset):
            self._first_batches = seen = []
            dataset = batches.noting_first(dataset, lambda arrays: seen.append(fingerprint(arrays)))
        return super()._feed(dataset, prefetched)

    def _check_start(self, model: keras.Model | None) -> None:
        """At the first step of `fit` or its like, see that all have the same model and batch."""
        if self._first_batches is None:
            return
        if model is not None:
            self._equalize(model)
        firsts, self._first_batches = self.team.gather(self._first_batches[:1]), None
        if self.team.is_chief and any(first != firsts[0] for first in firsts):
            log.warning(
                "The workers' first batches differ, but each uses only its own rows of what it "
                "takes for a common batch. Give all the same data and seeds, or give each its own "
                "input through strategy.distribute_datasets_from_function."
            )

    def _equalize(self, model: keras.Model, only_if_grown: bool = False) -> None:
        """Give all workers the chief's variables. Only those that differ travel."""
        variables = [*model.variables, *getattr(getattr(model, "optimizer", None), "variables", ())]
        if self.team.size == 1 or only_if_grown and self._equalized[model] == len(variables):
            return
        self._equalized[model] = len(variables)
        shapes = {f"variable {i}": f"{v.dtype}{list(v.shape)}" for i, v in enumerate(variables)}
        self.team.agree({"model": shapes | _way_of_running(model)})
        mirrored = [
            copies(variable)
            for variable in map(keras_internals.stored, variables)
            if tf_internals.is_mirrored(variable) and not getattr(variable, "apart", False)
        ]
        self._take_chiefs(mirrored)

    def _take_chiefs(self, mirrored: list[tuple[tf.Variable, ...]]) -> None:
        prints = self.team.gather([fingerprint([each[0].numpy()]) for each in mirrored])
        differing = [
            each for each, *own in zip(mirrored, *prints, strict=True) if len(set(own)) > 1
        ]
        with self.team._explaining():
            values = self._link.from_chief([each[0].read_value() for each in differing])
        for each, value in zip(differing, values, strict=True):
            for copy in each:
                copy.assign(value)

    def _find_divergence_anywhere(self, model: keras.Model) -> str | None:
        own = self._find_divergence(model)
        if self.team.size == 1:
            return own
        common = [
            (weight, each)
            for weight, each in self._equal_copies(model)
            if not getattr(keras_internals.stored(weight), "apart", False)
        ]
        sums = self.team.gather([checksums.checksum(each[0]) for _, each in common], _COMPARING)
        differing = [
            pair for pair, *found in zip(common, *sums, strict=True) if len(set(found)) > 1
        ]
        with self.team._explaining():
            chiefs = self._link.from_chief([each[0].read_value() for _, each in differing])
        for (weight, each), value in zip(differing, chiefs, strict=True):
            if not checksums.reconcile(each, value):
                own = own or f"Its copy of {weight.path!r} differs from the chief's."
        reports = enumerate(self.team.gather(own, _COMPARING))
        return next((f"On worker {rank}: {what}" for rank, what in reports if what), None)

    def _on_compile(self, model: keras.Model) -> None:
        super()._on_compile(model)
        self._equalize(model)

    def _writes_files(self) -> bool:
        return self.team.is_chief

    def _before_epoch_end(self, model: keras.Model) -> None:
        """Compare the workers now, as they all take the chief's variables after the callbacks."""
        if self.team.size > 1:
            self._warn_of(self._find_divergence_anywhere(model))

    def _on_epoch_end(self, model: keras.Model) -> None:
        """What a callback does to the chief's variables, or to stop any worker, holds for all."""
        model.stop_training = any(self.team.gather(bool(model.stop_training), "end an epoch"))
        self._equalize(model)

    def _time_exchange(self, model: keras.Model, gradient_dtype: str | None) -> float:
        on_host = max(self.team.gather(super()._time_exchange(model, gradient_dtype)))
        if self.team.size == 1:
            return on_host
        size = timing.count_bytes(model.trainable_weights, gradient_dtype)
        return on_host + timing.measure(self.team, self._link, size)(size)

    def _sum_over_hosts(self, tensors: list[tf.Tensor], compress: bool = False) -> list[tf.Tensor]:
        wire = self.gradient_dtype if compress else None
        return self._link.sum(tensors, wire=wire and tf.as_dtype(wire))


def _way_of_running(model: keras.Model) -> dict[str, Any]:
    """Return the settings that shape a step's exchanges. Workers that differ in one would hang."""
    own = {name: getattr(model, name, None) for name in ("jit_compile", "run_eagerly")}
    return own | {"step_hints": dataclasses.asdict(hints_of(model))}


def fingerprint(arrays: Sequence[Any]) -> int:
    value = 0
    for array in map(np.asarray, arrays):
        content = repr(array.tolist()).encode() if array.dtype.kind in "OS" else array.tobytes()
        value = zlib.crc32(content, value)
    return value
