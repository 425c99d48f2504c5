"""What the migration page says of batches, against tensor2tensor's rule for them."""

import bisect
import random

import tfmgpu


def t2t_buckets(batch_size=4096, max_length=256):
    """Return the exclusive bounds on a pair's length, and each bucket's pairs in a batch."""
    bounds = [8]
    while (following := max(bounds[-1] + 1, int(bounds[-1] * 1.1))) < max_length:
        bounds.append(following)
    counts = [max(1, batch_size // bound) for bound in [*bounds, max_length]]
    window = max(n for n in (60, 120, 180, 240, 360, 720, 840, 1260, 1680) if n <= 3 * max(counts))
    return bounds, [max(d for d in range(1, n + 1) if window % d == 0) for n in counts]


def t2t_steps_per_epoch(lengths, **sizes):
    bounds, counts = t2t_buckets(**sizes)
    return sum(1 / counts[bisect.bisect(bounds, max(pair))] for pair in lengths)


def test_a_packed_batch_holds_more_pairs_than_tensor2tensors(tmp_path):
    bounds, counts = t2t_buckets()
    assert (len(bounds), bounds[:2], bounds[12:14], bounds[-2:]) == (
        41,
        [8, 9],
        [20, 22],
        [215, 236],
    )
    assert (counts[0], counts[-1]) == (420, 15)

    rng = random.Random(0)
    sources = [rng.randint(3, 30) for _ in range(3000)]
    lengths = [(n, max(2, n + rng.randint(-4, 4))) for n in sources]

    class Lengths(tfmgpu.Text2TextProblem):
        vocab_type, is_generate_per_split = "character", True
        dataset_splits = [{"split": "train", "shards": 1}]

        def generate_samples(self, *_):
            return ({"inputs": "a" * (s - 1), "targets": "b" * (t - 1)} for s, t in lengths)

    Lengths().generate_data(tmp_path)
    ours = Lengths().steps_per_epoch(tmp_path, tfmgpu.registry.hparams("transformer_base"))
    assert ours < 0.9 * t2t_steps_per_epoch(lengths)
