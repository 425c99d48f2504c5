"""An export that is made where a GPU is visible serves on a machine without one."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import tfmgpu
from tests.formats.stored import HERE, PRICES
from tests.gpu.harness import needs_simulator, on_gpus

pytestmark = needs_simulator
SENTENCES = ["one cat", "city dog two"]


@on_gpus(2)
def export_beside_gpus(run, target, decode_hparams):
    assert tf.config.list_logical_devices("GPU")
    tfmgpu.export(run, target, decode_hparams=decode_hparams)


@pytest.fixture
def exported(tmp_path):
    """Return a function that exports a stored run, and gives its signature and its old answers."""
    shutil.unpack_archive(HERE / "version-1.zip", tmp_path)

    def export(kind, decode_hparams=None):
        target = tmp_path / "export"
        export_beside_gpus(run=tmp_path / kind, target=target, decode_hparams=decode_hparams)
        saved = saved_model_pb2.SavedModel.FromString((target / "saved_model.pb").read_bytes())
        graph = saved.meta_graphs[0].graph_def
        nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
        assert not {node.op for node in nodes if "Cudnn" in node.op or "GPU" in node.device}
        answers = json.loads((tmp_path / "answers.json").read_text())[kind]["predictions"]
        return tf.saved_model.load(target), answers

    return export


def serve(model, inputs):
    with tf.device("CPU:0"):
        return model.signatures["serving_default"](inputs=tf.constant(inputs))


def test_a_forecaster(exported):
    model, expected = exported("series")
    window = PRICES.to_numpy("float32")[None, -8:]
    np.testing.assert_allclose(serve(model, window)["outputs"][0, :, 0], expected, rtol=1e-4)


def test_an_lstm_translator(exported, tmp_path):
    model, expected = exported("tokens", "extra_length=3")
    problem = tfmgpu.registry.problem("translate")
    vocabulary = problem.vocabularies(tmp_path / "tokens" / "data")["inputs"]
    ids = tf.ragged.constant(vocabulary.encode_all(SENTENCES)).to_tensor()
    outputs = serve(model, ids)["outputs"].numpy().tolist()
    assert list(map(vocabulary.decode, outputs)) == expected


def test_a_transformer(exported):
    pytest.importorskip("tensorflow_text")
    model, expected = exported("text", "extra_length=3")
    assert [text.decode() for text in serve(model, SENTENCES)["outputs"].numpy()] == expected


def test_a_classifier(exported, tmp_path):
    model, expected = exported("images")
    found = serve(model, [(tmp_path / "red.png").read_bytes()])["probabilities"][0]
    np.testing.assert_allclose(found, expected, atol=1e-3)
