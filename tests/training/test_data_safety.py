"""A job's data is neither replaced under it, nor used when it is damaged."""

import contextlib
import errno
import fcntl
import json
import os
import subprocess
import sys

import pytest

import tfmgpu
from tests.cluster.workers import environment, python
from tests.data.corpora import write_shard
from tests.training.cheap_model import CHEAP
from tests.training.runs import AfterStep, assert_same_ending, command, toy_flags, write_corpus
from tfmgpu.cli import main
from tfmgpu.data.text.subwords import T2TSubwordVocabulary
from tfmgpu.training.folder import RunFolder


@pytest.fixture
def flags(tmp_path):
    given = toy_flags(tmp_path, **CHEAP, train_steps=4, data_dir=tmp_path / "data")
    return {name: value for name, value in given.items() if value is not None}


@pytest.fixture
def other_corpus(flags, tmp_path):
    """The data flags of another corpus, for the same folder."""
    shared = {name: flags[name] for name in ("problem", "vocab_type", "data_dir")}
    return shared | {"train": write_corpus(tmp_path, "other", 100, seed=7)}


@contextlib.contextmanager
def paused_job(flags):
    words = python("tests.training.paused_job", json.dumps(flags, default=str))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, env=environment(), **pipes) as job:
        try:
            assert job.stdout.readline() == "paused\n"
            yield job
        finally:
            job.kill()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def overwrite(path, change):
    """Change a file as a failing disk does: in place, and leaving its size and time."""
    status = path.stat()
    with path.open("r+b") as file:
        content = change(bytearray(file.read()))
        file.seek(0)
        file.write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def flip_a_bit(content):
    content[-5] ^= 1
    return content


def zero_a_block(content):
    return content[:20] + bytes(len(content) - 20)


@pytest.mark.slow
def test_a_running_jobs_data_is_shared_but_not_replaced(flags, other_corpus, tmp_path, caplog):
    with paused_job(flags) as job:
        before = contents(flags["data_dir"])
        second = flags | {"output_dir": tmp_path / "second"}
        for words in (command("datagen", other_corpus), command("train", second | other_corpus)):
            assert main(words) == 2
            assert "another job is using it" in caplog.records[-1].getMessage()
        assert contents(flags["data_dir"]) == before
        assert main(command("train", second)) == 0
        job.communicate("\n")
        assert job.returncode == 0
    assert_same_ending(flags["output_dir"], second["output_dir"], tolerance=1e-6)
    assert main(command("datagen", other_corpus)) == 0


@pytest.mark.slow
def test_a_killed_job_holds_no_data(flags, other_corpus):
    with paused_job(flags):
        assert main(command("datagen", other_corpus)) == 2
    assert main(command("datagen", other_corpus)) == 0


def test_without_locks_a_job_stops_rather_than_score_on_other_data(
    flags, other_corpus, monkeypatch
):
    def no_locks(file, operation, flock=fcntl.flock):
        if getattr(file, "name", "").endswith("manifest.json"):
            raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", no_locks)
    replace = AfterStep(lambda _, step: step == 2 and main(command("datagen", other_corpus)))
    with pytest.raises(tfmgpu.Error, match="Another job has replaced the data"):
        tfmgpu.train(**flags, callbacks=[replace])
    assert not RunFolder(flags["output_dir"]).has_begun()


@pytest.mark.slow
def test_a_damaged_shard_ends_the_command_with_one_message(stored):
    shard = stored / "tokens" / "data" / "translate-train-00003-of-00010"
    overwrite(shard, zero_a_block)
    words = ["-m", "tfmgpu", "train", f"--output_dir={stored / 'tokens'}", "--train_steps=999"]
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert done.returncode == 2
    assert f"{shard} is missing or damaged" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("kind", ["tokens", "series", "images"])
def test_a_flipped_bit_in_any_file_is_refused_before_training(stored, kind, caplog):
    (manifest,) = (stored / kind / "data").glob("*.manifest.json")
    for name in json.loads(manifest.read_text())["files"]:
        overwrite(manifest.with_name(name), flip_a_bit)
        assert main(["train", f"--output_dir={stored / kind}", "--cpu_devices=1"]) == 2
        assert name in caplog.records[-1].getMessage()
        overwrite(manifest.with_name(name), flip_a_bit)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("text", "translate-dev-00000-of-00001"),
        ("text", "translate.dev.text.jsonl"),
        ("series", "forecast.eval.npz"),
        ("images", "classify_images.pixels.bin"),
    ],
)
def test_damaged_dev_data_is_not_scored(stored, kind, name):
    overwrite(stored / kind / "data" / name, flip_a_bit)
    with pytest.raises(tfmgpu.Error, match=f"{name} is missing or damaged"):
        tfmgpu.load(stored / kind, devices=1).evaluate()


@pytest.mark.parametrize("change", [flip_a_bit, zero_a_block])
def test_damage_during_training_stops_it_before_the_next_evaluation(flags, change):
    def damage(model, step):
        for shard in flags["data_dir"].glob("*-train-*") if step == 1 else ():
            overwrite(shard, change)

    with pytest.raises(tfmgpu.Error, match="-of-00010 is missing or damaged"):
        tfmgpu.train(**flags | {"train_steps": 30}, callbacks=[AfterStep(damage)])
    assert not RunFolder(flags["output_dir"]).has_begun()


def test_a_flipped_id_in_tensor2tensors_shards_is_refused(tmp_path):
    vocabulary = T2TSubwordVocabulary.learn(["one two"], 30)
    vocabulary.write(tmp_path / "vocab.theirs.32768.subwords")
    ids = (*vocabulary.encode("one two"), 1)
    write_shard(shard := tmp_path / "theirs-train-00000-of-00001", [(ids, ids)] * 8)
    problem = tfmgpu.registry.problem("translate").configure(train=[str(tmp_path / "theirs")])
    problem.generate_data(tmp_path / "data")
    overwrite(shard, flip_a_bit)
    with pytest.raises(tfmgpu.Error, match=f"Cannot read the shard {shard}"):
        problem.dataset("train", tmp_path / "data", tfmgpu.registry.hparams("transformer_tiny"))
