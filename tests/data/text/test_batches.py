import math
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

import tfmgpu
from tests.data.corpora import make_pairs, problem_of, stored_ids
from tfmgpu.data.text import evaluation_batches

DEV = [*make_pairs(70, seed=1), ("n1 " * 300 + "n2", "n3"), *make_pairs(30, seed=2)]
both_layouts = pytest.mark.parametrize("packed", [True, False])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    problem, folder = problem_of(make_pairs(1500), DEV), tmp_path_factory.mktemp("data")
    problem.generate_data(folder)
    return problem, folder


def hparams(packed, **changes):
    usual = {"batch_size": 512, "global_batch_size": 0, "max_length": 64, "pack_sequences": packed}
    return tfmgpu.HParams(**usual | changes)


def batches(data, settings, count=-1, split="train", **options):
    problem, folder = data
    return list(problem.dataset(split, folder, settings, **options).take(count).as_numpy_iterator())


def same(first, second):
    first, second = tf.nest.flatten(first), tf.nest.flatten(second)
    return len(first) == len(second) and all(map(np.array_equal, first, second))


def sentences(ids, segments, positions):
    """Take a row apart in plain Python, checking all that describes it."""
    found = [tuple(ids[segments == number].tolist()) for number in range(1, segments.max() + 1)]
    padding = [0] * (len(ids) - sum(map(len, found)))
    assert ids.tolist() == [token for sentence in found for token in sentence] + padding
    assert positions.tolist() == [n for sentence in found for n in range(len(sentence))] + padding
    return found


def rows_of(batch):
    x, y, weights = batch
    assert all(array.dtype == np.int32 for array in [y, *x.values()])
    assert weights.dtype == np.float32
    assert np.array_equal(weights, y != 0)
    for n, row in enumerate(y):
        if "inputs" in x:
            sources, targets = ([tuple(ids[ids > 0].tolist())] for ids in (x["inputs"][n], row))
            shifted = x["decoder_inputs"][n]
        else:
            sources = sentences(
                x["packed_inputs"][n], x["input_segments"][n], x["input_positions"][n]
            )
            targets = sentences(row, x["target_segments"][n], x["target_positions"][n])
            shifted = x["packed_decoder_inputs"][n]
        expected = [token for target in targets for token in (1, *target[:-1])]
        assert shifted.tolist() == expected + [0] * (len(row) - len(expected))
        yield tuple(zip(sources, targets, strict=True))


def pairs_of(some_batches):
    return [pair for batch in some_batches for row in rows_of(batch) for pair in row]


@both_layouts
def test_each_epoch_shows_every_pair_once_in_new_company(data, packed):
    problem, folder = data
    steps = problem.steps_per_epoch(folder, hparams(packed))
    read = batches(data, hparams(packed), math.ceil(2 * steps))
    pairs = pairs_of(read)
    first, second = pairs[:1500], pairs[1500:3000]
    assert sorted(first) == sorted(second) == sorted(stored_ids(problem, folder))
    neighbours = [set(zip(epoch, epoch[1:], strict=False)) for epoch in (first, second)]
    assert len(neighbours[0] & neighbours[1]) < 150
    assert max(max(array.size for array in tf.nest.flatten(batch)) for batch in read) <= 512
    assert np.mean([weights.mean() for *_, weights in read]) > (0.96 if packed else 0.8)


def test_packed_batches_have_one_static_shape_and_mix_lengths(data):
    problem, folder = data
    specs = problem.dataset("train", folder, hparams(True)).element_spec
    assert all(spec.shape.is_fully_defined() for spec in tf.nest.flatten(specs))
    assert specs[1].shape[0] == problem.rows_per_device(folder, hparams(True)) == 16
    for batch in batches(data, hparams(True), 30):
        lengths = [len(target) for _, target in pairs_of([batch])]
        assert min(lengths) < 10 < 16 < max(lengths)


@both_layouts
def test_a_batch_depends_on_the_seed_and_the_step_alone(data, packed):
    settings = hparams(packed)
    assert same(batches(data, settings, 70)[60:], batches(data, settings, 10, start_step=60))
    far = 10**12
    assert same(
        batches(data, settings, 2, start_step=far)[1:],
        batches(data, settings, 1, start_step=far + 1),
    )
    assert not same(batches(data, settings, 1), batches(data, settings, 1, seed=1))


@both_layouts
def test_the_number_of_devices_does_not_change_the_batches(data, packed):
    one = batches(data, hparams(packed, batch_size=1024), 30)
    assert same(one, batches(data, hparams(packed, batch_size=256), 30, num_replicas=4))
    fixed = hparams(packed, global_batch_size=1024)
    assert same(one, batches(data, fixed, 30, num_replicas=3))
    assert same(
        batches(data, fixed, split="eval"), batches(data, fixed, split="eval", num_replicas=3)
    )


def test_the_strategy_gives_the_number_of_devices(data):
    problem, folder = data
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        assert problem.dataset("train", folder, hparams(True)).element_spec[1].shape[0] == 32


def test_accumulating_unpacked_batches_stays_within_the_batch_size(data):
    problem, folder = data
    settings = hparams(False, global_batch_size=2048)
    widest = max(max(x["inputs"].shape[1], y.shape[1]) for x, y, _ in batches(data, settings, 30))
    assert problem.rows_per_device(folder, settings) == 512 // widest
    assert problem.rows_per_device(folder, hparams(False)) is None


@both_layouts
@pytest.mark.parametrize("limit", ["max_length", "batch_size", "global_batch_size"])
def test_long_training_pairs_are_dropped_aloud(data, packed, limit, caplog):
    problem, folder = data
    settings = hparams(packed, **{limit: 9})
    short = [pair for pair in stored_ids(problem, folder) if max(map(len, pair)) <= 9]
    read = batches(data, settings, math.ceil(problem.steps_per_epoch(folder, settings)))
    assert sorted(pairs_of(read)[: len(short)]) == sorted(short)
    assert f"Dropped {1500 - len(short):,} of 1,500" in caplog.text
    with pytest.raises(tfmgpu.Error, match=f"Raise {limit}"):
        problem.dataset("train", folder, hparams(packed, **{limit: 1}))


@both_layouts
def test_evaluation_keeps_every_pair_in_order(data, packed):
    problem, folder = data
    settings, expected = hparams(packed, batch_size=128), stored_ids(problem, folder, "dev")
    read = batches(data, settings, split="eval", num_replicas=2)
    assert pairs_of(read) == expected
    assert len(expected) == len(DEV)
    assert all(y.size <= 256 or len(y) == 1 for _, y, _ in read)
    from_text = evaluation_batches(DEV, problem.feature_encoders(folder), settings, num_replicas=2)
    assert same(read, list(from_text.as_numpy_iterator()))
    totals = Counter()
    for counts in from_text.map(lambda *batch: problem.count(batch)):
        assert all(count.dtype == tf.int64 for count in counts.values())
        totals.update({key: int(count) for key, count in counts.items()})
    assert totals == {"examples": len(DEV), "tokens": sum(len(t) for _, t in expected)}


@both_layouts
def test_evaluating_text_survives_empty_and_endless_lines(data, packed):
    problem, folder = data
    encoders = problem.feature_encoders(folder)
    text = [("", ""), ("n1 " * 50_000, ""), ("", "n2")]
    read = evaluation_batches(text, encoders, hparams(packed)).as_numpy_iterator()
    assert [tuple(map(len, pair)) for pair in pairs_of(read)] == [(1, 1), (1024, 1), (1, 2)]
    assert not list(evaluation_batches([], encoders, hparams(packed)))


@both_layouts
def test_a_corpus_smaller_than_a_batch_trains(packed, tmp_path):
    problem = problem_of([("a", "b"), ("c d", "e")], [("a", "e")])
    problem.generate_data(tmp_path)
    seen = Counter(pairs_of(batches((problem, tmp_path), hparams(packed), 3)))
    assert set(seen) == set(stored_ids(problem, tmp_path))
    assert len(set(seen.values())) == 1


def test_mistakes_are_named(data, tmp_path):
    problem, folder = data
    for split, place, settings, message in [
        ("train", tmp_path, hparams(True), "holds no data"),
        ("test", folder, hparams(True), "no test split"),
        ("dev", folder, hparams(True), "Unknown split"),
        ("train", folder, hparams(True, batch_size=0), "batch_size must be"),
    ]:
        with pytest.raises(tfmgpu.Error, match=message):
            problem.dataset(split, place, settings)


@pytest.mark.slow
def test_datagen_starts_no_runtime_and_a_program_ends_while_prefetching(tmp_path):
    script = """
import sys, tensorflow as tf, tfmgpu

class Mine(tfmgpu.Text2TextProblem):
    def generate_samples(self, data_dir, tmp_dir, dataset_split):
        return ({"inputs": f"a {n}", "targets": f"b {n}"} for n in range(2000))

Mine().generate_data(sys.argv[1])
tf.config.threading.set_inter_op_parallelism_threads(3)  # Refused once the runtime has started.
hparams = tfmgpu.HParams(batch_size=8192)
batches = iter(Mine().dataset("train", sys.argv[1], hparams).prefetch(50))
next(batches)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=120)
