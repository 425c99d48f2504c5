"""Made-up corpora and problems for the data tests."""

import random

import tensorflow as tf

import tfmgpu


def make_pairs(count, seed=0, longest=20):
    """Pairs of nonsense, each source different, with targets about as long as their sources."""
    chance = random.Random(seed)
    words = ["".join(chance.choices("abcdeéfghü", k=chance.randint(2, 6))) for _ in range(200)]
    pairs = []
    for number in range(count):
        length = chance.randint(1, longest)
        source = [f"n{number}", *chance.choices(words, k=length - 1)]
        target = chance.choices(words, k=max(1, length + chance.randint(-2, 3)))
        pairs.append((" ".join(source), " ".join(target).upper()))
    return pairs


def write_corpus(stem, pairs):
    paths = [stem.with_suffix(".src"), stem.with_suffix(".tgt")]
    for side, path in enumerate(paths):
        path.write_text("".join(pair[side] + "\n" for pair in pairs), encoding="utf-8")
    return paths


def translate(**options):
    return tfmgpu.registry.problem("translate").configure(**options)


def problem_of(train, dev=None, **members):
    """A problem named `mine`, over whole tokens so that its ids decode back exactly."""

    def generate_samples(self, data_dir, tmp_dir, dataset_split):
        for source, target in train if dataset_split == "train" else dev or ():
            yield {"inputs": source, "targets": target}

    usual = {
        "generate_samples": generate_samples,
        "is_generate_per_split": True,
        "vocab_type": "token",
        "dataset_splits": [{"split": "train", "shards": 3}, {"split": "eval", "shards": 2}],
    }
    return type("Mine", (tfmgpu.Text2TextProblem,), usual | members)()


def stored_ids(problem, data_dir, label="train"):
    """Read shards as tensor2tensor does: by their glob, with TensorFlow's reader and parser."""
    files = sorted(map(str, data_dir.glob(f"{problem.name}-{label}*")))
    features = dict.fromkeys(("inputs", "targets"), tf.io.RaggedFeature(tf.int64))
    parsed = tf.io.parse_example(next(iter(tf.data.TFRecordDataset(files).batch(10**5))), features)
    sides = (map(tuple, parsed[side].to_list()) for side in features)
    return list(zip(*sides, strict=True))


def stored_text(problem, data_dir, label="train"):
    decode = problem.feature_encoders(data_dir)["inputs"].decode
    return [(decode(s), decode(t)) for s, t in stored_ids(problem, data_dir, label)]
