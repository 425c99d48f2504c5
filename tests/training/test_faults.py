"""Odd names, full disks and damaged files give a result or one message."""

import contextlib
import json
import os
import resource
import signal
import sys
from pathlib import Path

import pytest

import tfmgpu
from tests.training.cheap_model import CHEAP
from tests.training.runs import AfterStep, command, toy_flags
from tfmgpu.cli import main
from tfmgpu.terminal import table

ESCAPES = "\x1b]0;owned\x07\r\x9b2J\u202e"
ESCAPED = r"\x1b]0;owned\x07\r\x9b2J\u202e"


@contextlib.contextmanager
def files_of_at_most(size):
    """Stands in for a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def refusal(caplog, *words):
    assert main(list(map(str, words))) == 2
    return caplog.records[-1].getMessage()


@pytest.mark.parametrize("name", ["/dev/fd/{}", "/proc/self/fd/{}", "link"])
def test_decoding_to_an_open_descriptor_keeps_what_its_file_holds(stored, name, monkeypatch):
    """/dev/stdout is such a link, and `>>` opens the file for appending."""
    monkeypatch.chdir(stored)
    collected = stored / "all.csv"
    collected.write_text("earlier\n")
    with collected.open("a") as file:
        Path("link").symlink_to(f"/dev/fd/{file.fileno()}")
        target = f"--decode_to_file={name.format(file.fileno())}"
        assert main(["decode", "--output_dir=series", target, "--plot=a.svg"]) == 0
        file.write("later\n")
    lines = collected.read_text().splitlines()
    assert (lines[:2], len(lines), lines[-1]) == (["earlier", "date,Close"], 5, "later")


def test_a_full_disk_is_named(stored, caplog, monkeypatch):
    run, target = f"--output_dir={stored / 'series'}", stored / "export"
    with files_of_at_most(4096):
        exporting = refusal(caplog, "export", run, f"--export_dir={target}")
        reporting = refusal(caplog, "report", run)
    assert f"Cannot use {target}" in exporting and not target.exists()
    assert f"Cannot use {stored / 'series' / 'report.html'}" in reporting
    assert "/dev/full: No space" in refusal(caplog, "decode", run, "--decode_to_file=/dev/full")
    with Path("/dev/full").open("w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        assert "standard output: No space" in refusal(caplog, "list")


def test_names_that_are_not_utf_8_simply_work(tmp_path, capsys):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    flags = toy_flags(folder, **CHEAP, train_steps=7, profile=True)
    del flags["hparams"]
    assert main(command("train", flags)) == 0
    assert r"caf\xe9/run is at step 7" in capsys.readouterr().out
    config = json.loads((folder / "run" / "run.json").read_text("utf-8"))
    assert config["problem_options"]["train"] == list(map(str, flags["train"]))
    assert list(folder.glob("run/tensorboard/train/plugins/profile/*/*.pb"))
    tfmgpu.export(folder / "run", folder / "export", decode_hparams="beam_size=1")
    assert (folder / "export" / "saved_model.pb").exists()


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("text", '"train_steps"', '"trainsteps"'),
        ("text", '"train_steps": 305', '"train_steps": "305"'),
        ("text", '"kind": "text"', '"kind": "txt"'),
        ("text", '"eval_every"', '"evalevery"'),
        ("text", '"shared_vocab"', '"shared"'),
        ("text", '"averaging_frequency"', '"frequency"'),
        ("text", '"hidden_size"', '"hiden_size"'),
        ("text", '"batch_size"', '"batchsize"'),
        ("series", '"optimizer"', '"optimiser"'),
        ("text", '"vocab_type"', '"type"'),
        ("text", '"sha256"', '"sha"'),
        ("series", '"scaler"', '"scale"'),
        ("series", '"mean"', '"average"'),
    ],
)
def test_a_wrong_key_in_run_json_names_the_file(stored, kind, old, new, caplog):
    file = stored / kind / "run.json"
    file.write_text(file.read_text().replace(old, new))
    words = "evaluate", f"--output_dir={file.parent}", "--cpu_devices=1"
    assert str(file) in refusal(caplog, *words)


def test_a_wrong_key_in_samples_json_names_the_file(stored, caplog):
    samples = stored / "text" / "samples.json"
    samples.write_text(samples.read_text().replace('"step"', '"stp"'))
    assert f"{samples} is damaged" in refusal(caplog, "report", samples.parent)


@pytest.mark.parametrize(
    "line",
    [
        "[1]",
        '{"split": "dev", "stp": 1, "wall_s": 1, "loss": 1}',
        '{"split": "dev", "step": "1", "wall_s": 1, "loss": 1}',
        '{"split": [], "step": 1, "wall_s": 1, "loss": 1}',
        '{"split": "dev", "step": 1, "wall_s": 1, "los": 1}',
        '{"split": "dev", "step": 1, "wall_s": 1, "loss": 1, "bleu": "high"}',
        '{"split": "train", "step": 1, "wall_s": 1, "loss": 1, "epoch": 1, "examples": 1}',
    ],
)
def test_a_wrong_line_in_metrics_jsonl_is_named(stored, line, caplog):
    metrics = stored / "text" / "metrics.jsonl"
    metrics.write_text(f"{line}\n{metrics.read_text()}")
    assert f"Line 1 of {metrics} is damaged" in refusal(caplog, "report", metrics.parent)


def test_control_characters_reach_no_terminal(stored, caplog, capsys):
    assert ESCAPED in refusal(caplog, "report", stored / ESCAPES)
    with pytest.raises(tfmgpu.Error) as raised:
        tfmgpu.load(stored / ESCAPES)
    assert ESCAPED in str(raised.value)
    assert main(["report", str((stored / "text").rename(stored / ESCAPES))]) == 0
    assert ESCAPED in capsys.readouterr().out
    tfmgpu.log.log.warning("Skipped %s.", ESCAPES)
    assert caplog.records[-1].getMessage() == f"Skipped {ESCAPED}."


def test_a_table_aligns_wide_characters_and_keeps_text_as_text():
    rows = [["猫", 1], ["[red]:dog:", 200], ["a\nb\x1b", 30]]
    assert table(rows, " ", right=[1]) == [
        " 猫            1",
        " [red]:dog:  200",
        r" a\nb\x1b     30",
    ]
    assert table([]) == []


def test_replicas_that_have_come_apart_are_not_saved(tmp_path):
    def spoil_one_copy(model, step):
        if step == 3:
            copy = model.trainable_weights[0].value.values[1]
            copy.assign(2 * copy)

    flags = toy_flags(tmp_path, **CHEAP, cpu_devices=2, train_steps=4, save_every=2)
    with pytest.raises(tfmgpu.Error, match="copies of .* differ"):
        tfmgpu.train(**flags, callbacks=[AfterStep(spoil_one_copy)])
    assert len(list((tmp_path / "run" / "checkpoints").iterdir())) == 1
