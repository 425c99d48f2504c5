import copy
import random

import pytest

import tfmgpu
from tfmgpu import HParams


def sample():
    return HParams(i=1, f=0.5, s="a", b=False, items=[1])


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("f=1", "f", 1.0),
        ("f=1e-3,", "f", 0.001),
        ("s=", "s", ""),
        ("s='x'", "s", "'x'"),
        ("items=[3 4,5]", "items", [3, 4, 5]),
        ("i = 7, b=true", "i", 7),
        ("b=2", "b", True),
        ("b=False", "b", False),
    ],
)
def test_parse(text, name, value):
    found = getattr(sample().parse(text), name)
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("i=1.0", "whole number"),
        ("b=TRUE", "true or false"),
        ("f=nan", "a number"),
        ("item=[1]", "Did you mean items"),
        ("i=2,i=3", "twice"),
        ("i=[1]", "not a list"),
        ("items=1", "takes a list"),
        ("items[0]=5", "name=value"),
        ("i", "name=value"),
        ("f=2 i=3", "a number"),
    ],
)
def test_a_refused_override_changes_nothing(text, message):
    hparams = sample()
    with pytest.raises(tfmgpu.Error, match=message):
        hparams.parse(f"s=changed,{text}")
    assert hparams == sample()


def test_any_values_survive_being_written_and_parsed():
    rng = random.Random(0)
    for _ in range(300):
        values = {
            "i": rng.randint(-(10**9), 10**9),
            "f": rng.uniform(-1, 1) * 10 ** rng.randint(-12, 12),
            "s": "".join(rng.choices("ab*_=.-é/", k=rng.randint(0, 6))),
            "b": rng.random() < 0.5,
            "items": [rng.randint(-9, 9) for _ in range(rng.randint(0, 4))],
        }
        gap = " " * rng.randint(0, 2)
        parts = [f"{gap}{name}{gap}={gap}{value}{gap}" for name, value in values.items()]
        rng.shuffle(parts)
        parsed = sample().parse(",".join(parts))
        assert parsed.values() == values
        assert sample().parse_json(parsed.to_json()) == parsed


def test_any_text_is_parsed_or_refused_with_an_error():
    rng = random.Random(1)
    pieces = ["i", "f", "items", "=", ",", "[", "]", " ", "1", ".", "x", "\n"]
    outcomes = set()
    for _ in range(3000):
        try:
            sample().parse("".join(rng.choices(pieces, k=rng.randint(1, 6))))
            outcomes.add("parsed")
        except tfmgpu.Error:
            outcomes.add("refused")
    assert outcomes == {"parsed", "refused"}


def test_attributes_are_typed_and_new_ones_are_recorded():
    hparams = sample()
    hparams.f, hparams.extra = 2, "x"
    assert hparams.values() == sample().values() | {"f": 2.0, "extra": "x"}
    with pytest.raises(tfmgpu.Error, match="whole number"):
        hparams.i = "two"
    with pytest.raises(AttributeError, match="Did you mean extra"):
        _ = hparams.extr
    with pytest.raises(tfmgpu.Error, match="so that a run can store it"):
        hparams.function = print


def test_an_optional_name_joins_the_values_once_it_is_set():
    hparams = sample()
    hparams.add_optional("rare", 5)
    hparams.add_optional("i", 9)
    assert (hparams.rare, hparams.i, hparams) == (5, 1, sample())
    assert hparams.copy().parse("rare=6").values() == sample().values() | {"rare": 6}
    with pytest.raises(ValueError, match="whole number"):
        hparams.rare = "six"
    assert "rare" not in hparams


def test_the_errors_have_tensor2tensors_types():
    with pytest.raises(TypeError, match="is None"):
        HParams(a=None).parse("a=1")
    for text in ("i=1.0", "b=TRUE", "x=1", "i=2,i=3", "i=[1]", "items=1", "items[0]=5"):
        with pytest.raises(ValueError):
            sample().parse(text)
    for name, value in (("empty", []), ("i", 2)):
        with pytest.raises(ValueError):
            sample().add_hparam(name, value)
    hparams = HParams(a=None)
    hparams.add_hparam("a", 2)
    assert hparams.a == 2


@pytest.mark.parametrize("make_copy", [HParams.copy, copy.copy, copy.deepcopy])
def test_copies_are_independent(make_copy):
    original = sample()
    twin = make_copy(original)
    twin.items.append(2)
    twin.del_hparam("i")
    assert original == sample()
    assert "i" not in twin


def test_assigning_to_a_misspelt_name_warns_and_a_new_one_does_not(caplog):
    hparams = tfmgpu.registry.hparams("transformer_base")
    hparams.experts = 8
    hparams.add_hparam("hidden_sizes", [1, 2], "Declared, and so meant.")
    assert not caplog.text
    hparams.hiden_size = 256
    assert "hiden_size is new" in caplog.text and "Did you mean hidden_size?" in caplog.text
    assert (hparams.hidden_size, hparams.hiden_size) == (512, 256)


def test_no_built_in_set_looks_misspelt(caplog):
    for name in tfmgpu.registry.list_hparams():
        if tfmgpu.registry._hparams_sets.get(name).__module__.startswith("tfmgpu."):
            tfmgpu.registry.hparams(name)
    assert "Did you mean" not in caplog.text
