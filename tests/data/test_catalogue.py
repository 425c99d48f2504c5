import gzip

import pytest

import tfmgpu
from tests.data.corpora import make_pairs, side_of, stored_text, tar_of, write_shard

PAIRS = make_pairs(8, longest=3)
WMT = {
    "training-parallel-nc-v13.tgz": ["training-parallel-nc-v13/news-commentary-v13.de-en"],
    "training-parallel-commoncrawl.tgz": ["commoncrawl.de-en"],
    "training-parallel-europarl-v7.tgz": ["training/europarl-v7.de-en"],
    "dev.tgz": ["dev/newstest2013"],
}
ENFR = {"baseline-1M-enfr.tgz": [f"baseline-1M-enfr/baseline-1M_{s}" for s in ("train", "valid")]}
ENVI = {"train-en-vi.tgz": ["train"], "dev-2012-en-vi.tgz": ["tst2012"]}


def generate(name, tmp_path):
    problem = tfmgpu.registry.problem(name).configure(num_shards=1)
    splits = problem.generate_data(tmp_path / "data", tmp_path)["splits"]
    assert set(stored_text(problem, tmp_path / "data")) <= set(PAIRS)
    return {split: totals["examples"] for split, totals in splits.items()}


@pytest.mark.parametrize(
    ("name", "archives", "language", "sizes", "vocabulary"),
    [
        ("translate_ende_wmt8k", WMT, "de", (24, 8), 8192),
        ("translate_ende_wmt32k", WMT, "de", (24, 8), 32768),
        ("translate_enfr_wmt_small8k", ENFR, "fr", (8, 8), 8192),
        ("translate_enfr_wmt_small32k", ENFR, "fr", (8, 8), 32768),
        ("translate_envi_iwslt32k", ENVI, "vi", (8, 8), 32768),
        ("translate_enit", {"it-en.tgz": ["europarl-v7.it-en"]}, "it", (7, 1), None),
    ],
)
def test_corpora_work_offline(name, archives, language, sizes, vocabulary, tmp_path, no_network):
    with pytest.raises(tfmgpu.Error, match=f"save it as {tmp_path / next(iter(archives))}"):
        generate(name, tmp_path)
    for archive, stems in archives.items():
        sides = enumerate(["en", language])
        files = {f"{stem}.{code}": side_of(PAIRS, side) for side, code in sides for stem in stems}
        (tmp_path / archive).write_bytes(tar_of(files))
    assert tuple(generate(name, tmp_path).values()) == sizes
    assert (tmp_path / f"data/vocab.{name}.{vocabulary}.subwords").exists() == bool(vocabulary)


def test_multi30k_and_the_files_in_tmp_dir(tmp_path, no_network):
    for side, (code, role) in enumerate([("en", "inputs"), ("de", "targets")]):
        for stem, count in ("train", 8), ("val", 3), ("test_2016_flickr", 2):
            (tmp_path / f"{stem}.{code}.gz").write_bytes(
                gzip.compress(side_of(PAIRS[:count], side))
            )
        for split, count in ("train", 7), ("eval", 4):
            (tmp_path / f"{role}.{split}.txt").write_bytes(side_of(PAIRS[:count], side))
    assert generate("translate_ende_multi30k", tmp_path) == {"train": 8, "eval": 3, "test": 2}
    assert generate("text2text_tmpdir", tmp_path) == {"train": 7, "eval": 4}


@pytest.mark.parametrize(
    ("name", "symbols", "longest", "answer"),
    [
        ("identity_binary40", 2, (40, 400), list),
        ("identity_decimal40", 10, (40, 400), list),
        ("reverse_binary40", 2, (40, 400), reversed),
        ("reverse_decimal40", 10, (40, 400), reversed),
        ("shift_decimal40", 20, (40, 80), lambda row: [n + 10 for n in row]),
        ("reverse_binary40_test", 2, (10, 10), reversed),
    ],
)
def test_toy_problems(name, symbols, longest, answer, tmp_path):
    problem = tfmgpu.registry.problem(f"algorithmic_{name}")
    sizes = (1000, 100) if name.endswith("test") else (100_000, 10_000)
    assert (problem.train_size, problem.dev_size) == sizes
    problem.train_size, problem.dev_size = 300, 30
    assert problem.generate_data(tmp_path)["vocab_size"] == symbols + 2
    for label, limit in zip(("train", "dev"), longest, strict=True):
        pairs = stored_text(problem, tmp_path, label)
        rows = [[list(map(int, text.split())) for text in pair] for pair in pairs]
        assert all(target == list(answer(source)) for source, target in rows)
        assert {n for source, _ in rows for n in source} == set(range(min(symbols, 10)))
        assert 0.8 * limit < max(len(source) for source, _ in rows) <= limit


def test_a_toy_problem_takes_tensor2tensors_shards(tmp_path):
    name = "algorithmic_reverse_decimal40"
    for split in "train", "dev":
        write_shard(tmp_path / f"{name}-{split}-00000-of-00001", [([2, 11, 1], [11, 2, 1])])
    assert list(tfmgpu.registry.problem(name).text_pairs("eval", tmp_path)) == [("0 9", "9 0")]
