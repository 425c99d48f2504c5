import math
import random
from collections import Counter

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tfmgpu.t2t import commands
from tfmgpu.t2t.commands.scoring import bleu, tokenize


@pytest.mark.parametrize(
    ("line", "tokens"),
    [
        ("$3.50, doesn't", "$ 3.50 , doesn ' t"),
        ("pages 1-2", "pages 1-2"),
        ("in 1990.", "in 1990."),
        ("«m².5»", "« m² . 5»"),
    ],
)
def test_tokens(line, tokens):
    assert tokenize(line) == tokens


def by_the_definition(translations, references):
    def grams(line, n):
        return Counter(zip(*(line.split()[i:] for i in range(n)), strict=False))

    logs, halvings = 0.0, 0
    for n in range(1, 5):
        pairs = [(grams(t, n), grams(r, n)) for t, r in zip(translations, references, strict=True)]
        matches, total = sum((t & r).total() for t, r in pairs), sum(t.total() for t, _ in pairs)
        if total:
            halvings += matches == 0
            logs += math.log(matches / total if matches else 1 / (2**halvings * total))
    ours, theirs = (len(" ".join(lines).split()) for lines in (translations, references))
    return 100 * math.exp(logs / 4) * min(1, math.exp(1 - theirs / ours)) if ours else 0


def test_any_corpus_scores_as_the_definition_says():
    rng = random.Random(0)
    for _ in range(300):
        count = rng.randint(1, 3)
        sides = [
            [" ".join(rng.choices("abcd", k=rng.randint(0, 6))) for _ in range(count)] for _ in "tr"
        ]
        assert bleu(*sides) == pytest.approx(by_the_definition(*sides))


@pytest.fixture
def reference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reference").write_text("the cat sat on the mat.\n")
    return "--reference=reference"


def test_the_command_prints_tensor2tensors_figure_and_lines(reference, tmp_path, capsys):
    (tmp_path / "lower").write_bytes(b"\xef\xbb\xbfthe cat is on the mat.\r\n \r\n")
    (tmp_path / "upper").write_text("The cat sat on the mat.")
    assert commands.bleu(["--translation=lower", reference]) == 0
    assert capsys.readouterr().out == "BLEU_uncased =  48.89\nBLEU_cased =  48.89\n"
    assert commands.bleu(["--translation", "upper", reference, "--bleu_variant=uncased"]) == 0
    assert capsys.readouterr().out == "BLEU_uncased = 100.00\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--translation=two"], "two has 2 lines, and reference has 1"),
        (["--translation=absent"], "absent"),
        (["--translation=two", "--bleu_variant=case"], "Did you mean cased"),
        (["--translations_dir=."], "--event_dir"),
        ([], "either --translation or"),
    ],
)
def test_mistakes(reference, tmp_path, caplog, flags, message):
    (tmp_path / "two").write_text("a\nb\n")
    assert commands.bleu([reference, *flags]) == 2
    assert message in caplog.text


def test_a_folder_is_scored_into_events_and_never_twice(reference, tmp_path):
    flags = [reference, "--translations_dir=.", "--event_dir=events", "--bleu_variant=cased"]
    (tmp_path / "model.ckpt-200").write_text("the cat is on the mat.\n")
    assert commands.bleu(flags) == 0
    (tmp_path / "model.ckpt-1000").write_text("the cat sat on the mat.\n")
    assert commands.bleu(flags) == 0
    events = EventAccumulator("events", {"tensors": 0}).Reload().Tensors("BLEU_cased")
    found = sorted((event.step, round(event.tensor_proto.float_val[0], 2)) for event in events)
    assert found == [(200, 48.89), (1000, 100)]
