import os
import subprocess
import sys

import pytest
import tensorflow as tf

import tfmgpu
from tests.models.tiny import tiny_model
from tfmgpu.tasks.text import translation
from tfmgpu.tasks.text.decode_hparams import decode_settings


class Pieces:
    def encode(self, text):
        return [2]

    def decode(self, ids):
        return "ein schnee@@ be@@ deckter @ berg@@"


def test_remove_bpe_joins_the_pieces_of_a_translation(monkeypatch):
    found = tf.constant([[[2]]]), tf.constant([[-1.0]])
    monkeypatch.setattr(translation, "beam_search", lambda *_, **__: tuple(map(tf.identity, found)))
    with tfmgpu.MirroredStrategy(1).scope():
        model = tiny_model("transformer")
    encoders = {"inputs": Pieces(), "targets": Pieces()}
    plain, joined = (
        translation.Translator(model, encoders, 8, decode_settings(changes)).translate(["a"])
        for changes in ("", "remove_bpe=true")
    )
    assert (plain, joined) == ([Pieces().decode([])], ["ein schneebedeckter @ berg"])


class Numbers:
    def encode(self, text):
        return [int(word) for word in text.split()]

    def decode(self, ids):
        return " ".join(str(number) for number in ids if number > 1)


def translator_that_searches_with(search, devices, monkeypatch):
    monkeypatch.setattr(translation, "beam_search", lambda _, ids, *__, **___: search(ids))
    with tfmgpu.MirroredStrategy(devices).scope():
        model = tiny_model("transformer")
    encoders = {"inputs": Numbers(), "targets": Numbers()}
    return translation.Translator(model, encoders, 8, decode_settings("batch_size=3"))


@pytest.mark.parametrize("devices", [1, 2])
def test_each_sentence_of_many_batches_gets_its_own_translation(devices, monkeypatch):
    def echo(ids):
        return ids[:, None], tf.zeros([tf.shape(ids)[0], 1])

    sentences = [" ".join([str(n)] * (n % 7)) for n in range(2, 200)]
    translator = translator_that_searches_with(echo, devices, monkeypatch)
    assert translator.translate(sentences) == sentences


def test_a_search_that_runs_out_of_memory_names_a_smaller_batch(monkeypatch):
    def fail(ids):
        raise MemoryError

    def search(ids):
        return tf.numpy_function(fail, [ids], [tf.int32, tf.float32])

    translator = translator_that_searches_with(search, 1, monkeypatch)
    with pytest.raises(tfmgpu.Error, match=r"Out of memory with 3 sentences.*batch_size=1\."):
        translator.translate(["2 3"] * 30)


@pytest.mark.slow
def test_a_long_search_makes_no_onednn_code_for_each_length(translator):
    """Each such piece of code stays in memory. Only the encoder, outside the loop, needs any."""
    script = (
        "import sys, tfmgpu; run = tfmgpu.load(sys.argv[1], devices=1); "
        "run.predict('one cat', 'alpha=9,extra_length=100')"
    )
    variables = os.environ | {"ONEDNN_VERBOSE": "profile_create", "TF_ENABLE_ONEDNN_OPTS": "1"}
    command = [sys.executable, "-c", script, translator]
    printed = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert 0 < printed.stdout.count("create:cache_miss") < 50
