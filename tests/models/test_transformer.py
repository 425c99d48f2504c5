import keras
import numpy as np
import pytest
import tensorflow as tf

import tfmgpu
from tests.models.plain_transformer import plain_logits
from tests.models.tiny import PAIRS, VOCAB, packed_batch, padded_batch, shifted, tiny_model
from tfmgpu.data import TextSpec
from tfmgpu.models import transformer_sets
from tfmgpu.models.build import compile_model, prepare_hparams
from tfmgpu.models.losses import TokenLoss
from tfmgpu.models.objective import TrainingLength

POST_NORM = "layer_preprocess_sequence=none,layer_postprocess_sequence=dan"
NO_DROPOUT = "layer_prepostprocess_dropout=0,attention_dropout=0,relu_dropout=0,num_hidden_layers=1"


def plain_loss_and_gradients(model):
    with tf.GradientTape() as tape:
        logits = tf.concat([plain_logits(model, s, shifted(t)) for s, t in PAIRS], 0)
        wanted = tf.one_hot([i for _, t in PAIRS for i in t], VOCAB, 0.9, 0.1 / (VOCAB - 1))
        loss = tf.reduce_mean(keras.losses.kl_divergence(wanted, tf.nn.softmax(logits)))
    return loss, tape.gradient(loss, model.trainable_weights)


@pytest.mark.parametrize("make_batch", [packed_batch, padded_batch])
@pytest.mark.parametrize(
    "changes", ["", POST_NORM, "shared_embedding_and_softmax_weights=false,num_decoder_layers=1"]
)
def test_each_sentence_gets_the_logits_that_it_would_get_alone(changes, make_batch):
    model, (x, y) = tiny_model("transformer", changes), make_batch()
    expected = np.concatenate([plain_logits(model, s, shifted(t)) for s, t in PAIRS])
    np.testing.assert_allclose(model(x).numpy()[y > 0], expected, atol=2e-5)


def test_a_step_on_the_tuned_path_is_a_plain_step():
    with tfmgpu.MirroredStrategy(2).scope():
        model = tiny_model("transformer", f"{NO_DROPOUT},optimizer=sgd")
        model.hparams.parse("learning_rate_schedule=constant,learning_rate_constant=1")
        compile_model(model, "text", model.hparams, TrainingLength())
    loss, gradients = plain_loss_and_gradients(tiny_model("transformer", NO_DROPOUT))
    before, (x, y) = model.get_weights(), packed_batch()
    logs = model.train_on_batch(x, y, (y > 0).astype("float32"), return_dict=True)
    assert model.step_hints.jit_compile
    assert logs["loss"] == pytest.approx(float(loss), rel=1e-5)
    assert logs["gradient_norm"] == pytest.approx(float(tf.linalg.global_norm(gradients)), rel=1e-4)
    for old, new, gradient in zip(before, model.get_weights(), gradients, strict=True):
        np.testing.assert_allclose(old - new, gradient, atol=1e-5)


@pytest.mark.parametrize(
    ("precision", "error"), [("bfloat16", 3 * 2**-4), ("float16", 3 * 2**-5.5)]
)
def test_mixed_precision_is_close_to_float32(precision, error):
    # Rounding flips a share of the ReLUs, and the gradient's error is about that share's root.
    wide = f"{NO_DROPOUT},filter_size=256"
    model = tiny_model("transformer", f"{wide},precision={precision}")
    loss, expected = plain_loss_and_gradients(tiny_model("transformer", wide))
    x, y = packed_batch()

    @tf.function(autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss = TokenLoss(0.1)(y, logits, y > 0)
        return logits, loss, tape.gradient(loss, model.trainable_weights)

    logits, found_loss, found = step(x)
    assert (logits.dtype.name, keras.config.dtype_policy().name) == (precision, "float32")
    assert float(found_loss) == pytest.approx(float(loss), rel=error / 5)
    differences = [a - tf.convert_to_tensor(b) for a, b in zip(expected, found, strict=True)]
    assert tf.linalg.global_norm(differences) < error * tf.linalg.global_norm(expected)


@pytest.mark.parametrize(
    "name", ["layer_prepostprocess_dropout", "attention_dropout", "relu_dropout"]
)
def test_each_dropout_acts_in_training_alone(name):
    model = tiny_model("transformer", NO_DROPOUT.replace(f"{name}=0", f"{name}=0.5"))
    x, _ = packed_batch()
    assert not np.allclose(model(x, training=True), model(x, training=True))
    np.testing.assert_array_equal(model(x), tiny_model("transformer", NO_DROPOUT)(x))


def test_the_benchmark_model_has_the_stated_size():
    hparams = tfmgpu.registry.hparams("transformer_bench")
    model = tfmgpu.registry.model("transformer")(TextSpec(8000, 8000, True), hparams)
    attention, feed_forward, norm = 4 * 256**2, 2 * 256 * 1024 + 1024 + 256, 2 * 256
    assert model.count_params() == 8000 * 256 + 9 * attention + 6 * feed_forward + 17 * norm


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("base", (6, 512, 2048, 8, 4096, 0.1, 8000)),
        ("base_single_gpu", (6, 512, 2048, 8, 1024, 0.1, 16000)),
        ("big", (6, 1024, 4096, 16, 2048, 0.3, 8000)),
        ("big_single_gpu", (6, 1024, 4096, 16, 2048, 0.1, 16000)),
        ("small", (2, 256, 1024, 4, 4096, 0.1, 8000)),
        ("tiny", (2, 128, 512, 4, 4096, 0.1, 8000)),
    ],
)
def test_the_sets_are_tensor2tensors_and_described(name, sizes):
    hparams = tfmgpu.registry.hparams(f"transformer_{name}")
    names = "num_hidden_layers hidden_size filter_size num_heads batch_size"
    names += " layer_prepostprocess_dropout learning_rate_warmup_steps"
    assert tuple(map(hparams.get, names.split())) == sizes
    assert all(map(hparams.description, hparams.values()))


@pytest.mark.parametrize("tokens", [10**3, 10**6, 10**8, 10**9])
def test_a_suggested_run_outlasts_its_warm_up(tokens):
    recipe = transformer_sets.suggest_recipe(tokens)
    hparams = tfmgpu.registry.hparams(recipe.hparams_set).update(recipe.overrides)
    assert recipe.min_steps >= 3 * hparams.learning_rate_warmup_steps


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("num_heads=3", "multiple of num_heads"),
        ("relu_dropout=1", "below 1"),
        ("batch_size=0", "at least 1"),
        ("layer_preprocess_sequence=none", "none and dan"),
        ("precision=bf16", "bfloat16"),
        ("optimizer=adma", "Did you mean adam"),
        ("learning_rate_constant=-1", "at least 0"),
    ],
)
def test_bad_hparams_are_refused(changes, message):
    with pytest.raises(tfmgpu.Error, match=message):
        prepare_hparams(
            "transformer", "text", tfmgpu.registry.hparams("transformer_tiny").parse(changes)
        )
