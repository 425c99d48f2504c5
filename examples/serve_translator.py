"""Translates standard input with an exported model of either format, without tfmgpu.

python examples/serve_translator.py EXPORT_DIR < sentences.txt
"""

import sys
from pathlib import Path


def with_saved_model(folder, sentences):
    import tensorflow as tf
    import tensorflow_text  # noqa: F401  (It has the SentencePiece ops.)

    serve = tf.saved_model.load(folder).signatures["serving_default"]
    for start in range(0, len(sentences), 64):
        outputs = serve(inputs=tf.constant(sentences[start : start + 64]))["outputs"]
        yield from (text.decode() for text in outputs.numpy())


def with_ctranslate2(folder, sentences, beam_size=4, alpha=0.6):
    import ctranslate2
    from sentencepiece import SentencePieceProcessor

    source, target = (SentencePieceProcessor(f"{folder}/{s}.model") for s in ("inputs", "targets"))
    # CTranslate2 penalises length by another formula than `tfmgpu decode`. To get the same
    # answer, ask it for all its hypotheses with their plain scores, and choose here.
    results = ctranslate2.Translator(folder).translate_batch(
        source.encode([sentence.strip() for sentence in sentences], out_type=str),
        max_batch_size=64,
        beam_size=beam_size,
        patience=4,
        num_hypotheses=4 * beam_size,
        length_penalty=0,
        min_decoding_length=0,
        return_scores=True,
    )
    for result in results:
        found = zip(result.scores, result.hypotheses, strict=True)
        _, tokens = max(found, key=lambda one: one[0] / ((6 + len(one[1])) / 6) ** alpha)
        yield target.decode(tokens).strip() if tokens else ""


translate = with_ctranslate2 if Path(sys.argv[1], "model.bin").exists() else with_saved_model
for translation in translate(sys.argv[1], sys.stdin.read().splitlines()):
    print(translation)
