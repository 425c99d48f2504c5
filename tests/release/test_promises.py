"""All that the manual of a release documents still exists. Each release has a list here."""

import configparser
import dis
import importlib
import inspect
import pkgutil
import re
import tomllib
from pathlib import Path

import pytest

import tfmgpu
from tfmgpu.cli.commands import app
from tfmgpu.optimizers.check import GradientCheck
from tfmgpu.t2t import provide_import_names
from tfmgpu.tasks.text.decode_hparams import decode_settings
from tfmgpu.training.run import Run, run_class

ROOT = Path(__file__).parents[2]
# Users get these as results, and never import them.
RESULTS = {
    "GradientCheck": GradientCheck,
    "Run": Run,
    "TextRun": run_class("text"),
    "SeriesRun": run_class("series"),
    "ImageRun": run_class("images"),
}


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.toml")), ids=lambda path: path.stem)
def release(request):
    provide_import_names()
    return tomllib.loads(request.param.read_text("utf-8"))


def find(path):
    first, *rest = path.split(".")
    if first not in RESULTS:
        return pkgutil.resolve_name(path)
    return getattr(RESULTS[first], rest[0]) if rest else RESULTS[first]


def lost(table, exists):
    """Return the words of a table for which `exists(key, word)` is false."""
    pairs = [(key, word) for key, words in table.items() for word in words.split()]
    assert pairs
    return [f"{key}: {word}" for key, word in pairs if not exists(key, word)]


def has_attribute(owner, name):
    """Say whether `owner` has the attribute, or is a class that gives it to its instances."""
    members = [vars(base) for base in getattr(owner, "__mro__", ())]
    declared = {name for own in members for name in own.get("__annotations__", ())}
    assigned = {
        step.argval
        for own in members
        for method in filter(inspect.isfunction, own.values())
        for step in dis.get_instructions(method)
        if step.opname == "STORE_ATTR"
    }
    return hasattr(owner, name) or name in declared | assigned


def broken_parameters(documented, function):
    """Return the parameters through which a call that suited `documented` would now differ."""
    old = inspect.signature(eval(f"lambda {documented[1:-1]}: None")).parameters
    new = dict(inspect.signature(function).parameters)
    new.pop("self", None)

    def is_kept(position, before):
        if before.kind in (before.VAR_POSITIONAL, before.VAR_KEYWORD):
            return any(now.kind == before.kind for now in new.values())
        now = new.get(before.name)
        if now is None or before.default not in (before.empty, now.default):
            return False
        if before.kind == before.KEYWORD_ONLY:
            return now.kind in (now.KEYWORD_ONLY, now.POSITIONAL_OR_KEYWORD)
        return now.kind == before.kind and list(new).index(now.name) == position

    changed = [p.name for position, p in enumerate(old.values()) if not is_kept(position, p)]
    required = [
        p.name
        for p in new.values()
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    return changed + [name for name in required if name not in old]


def test_modules_keep_their_names(release):
    modules = {path: importlib.import_module(path) for path in release["modules"]}
    assert not lost(release["modules"], lambda path, name: hasattr(modules[path], name))
    assert {path: find(path) for path in release["constants"]} == release["constants"]


def test_classes_keep_their_attributes(release):
    assert not lost(release["attributes"], lambda path, name: has_attribute(find(path), name))


def test_functions_keep_their_parameters(release):
    signatures = release["signatures"].items()
    broken = {path: broken_parameters(documented, find(path)) for path, documented in signatures}
    assert not {path: names for path, names in broken.items() if names}


def test_commands_keep_their_flags_and_defaults(release):
    def flags(command):
        for argument in app[command].assemble_argument_collection():
            for name in argument.names:
                name = re.sub(r"(?<=\w)-", "_", name)
                yield from (name, f"{name}={argument.field_info.default}")

    assert set(release["commands"]) <= set(app)
    known = {command: set(flags(command)) for command in release["commands"]}
    assert not lost(release["commands"], lambda command, flag: flag in known[command])


def test_installed_commands_keep_their_flags(release, capsys):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    scripts = dict(re.findall(r"(\S+) = (\S+)", setup["options.entry_points"]["console_scripts"]))

    def flags(command):
        assert pkgutil.resolve_name(scripts[command])(["--help"]) == 0
        return re.findall(r"--\w+", capsys.readouterr().out)

    assert flags("tfmgpu")
    known = {command: flags(command) for command in release["t2t_commands"]}
    assert not lost(release["t2t_commands"], lambda command, flag: flag in known[command])


def test_problems_models_and_hparams_stay_registered(release):
    registry = tfmgpu.registry
    known = {"problems": registry.list_problems(), "models": registry.list_models()}
    assert not lost(release["registry"], lambda kind, name: name in known[kind])
    sets = {name: registry.hparams(name) for name in release["hparams"]}
    assert not lost(release["hparams"], lambda name, hparam: hasattr(sets[name], hparam))
    assert release["decode_hparams"].items() <= decode_settings().values().items()


def test_the_environment_is_still_read(release):
    source = "".join(path.read_text("utf-8") for path in (ROOT / "tfmgpu").rglob("*.py"))
    names = release["environment"] | release["entry_points"]
    assert not lost(names, lambda _, name: f'"{name}"' in source)


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, *, c=2, **rest: None, []),
        (lambda a=0, b=1, c=2, new=3, **more: None, []),
        (lambda a, renamed=1, *, c=2, **rest: None, ["b"]),
        (lambda a, new=0, b=1, *, c=2, **rest: None, ["b"]),
        (lambda a, *, b=1, c=2, **rest: None, ["b"]),
        (lambda a, /, b=1, *, c=2, **rest: None, ["a"]),
        (lambda a, b, *, c=3, **rest: None, ["b", "c"]),
        (lambda a, b=1, *, c=2, new: None, ["rest", "new"]),
    ],
)
def test_a_changed_signature_is_noticed(function, broken):
    assert broken_parameters("(a, b=1, *, c=2, **rest)", function) == broken


def test_a_lost_attribute_is_noticed():
    table = {"Run": "metrics spec absent"}
    assert lost(table, lambda path, name: has_attribute(find(path), name)) == ["Run: absent"]
