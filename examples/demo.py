"""Train an English-Italian Transformer on a synthetic corpus, and translate unseen sentences.

The corpus comes from a toy grammar, so that a small model can learn all of it in a minute or
two: articles and adjectives agree with their noun, and adjectives follow it.
"""

import argparse
import itertools
import os
import random
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tfmgpu
from tfmgpu.devices import describe_hardware

NOUNS = {  # English: (Italian, whether it is feminine)
    "cat": ("gatto", False),
    "dog": ("cane", False),
    "horse": ("cavallo", False),
    "boy": ("ragazzo", False),
    "cook": ("cuoco", False),
    "girl": ("ragazza", True),
    "cow": ("mucca", True),
    "fox": ("volpe", True),
    "goat": ("capra", True),
    "queen": ("regina", True),
}
ADJECTIVES = {"": "", "tired": "stanc", "small": "piccol", "tall": "alt", "slow": "lent"}
ARTICLES = {"the": ("il", "la"), "a": ("un", "una")}
VERBS = {"sees": "vede", "follows": "segue", "loves": "ama", "helps": "aiuta", "calls": "chiama"}


def noun_phrases():
    for article, adjective, noun in itertools.product(ARTICLES, ADJECTIVES, NOUNS):
        italian, feminine = NOUNS[noun]
        agreeing = ADJECTIVES[adjective] + "oa"[feminine] if adjective else ""
        yield f"{article} {adjective} {noun}", f"{ARTICLES[article][feminine]} {italian} {agreeing}"


def synthetic_pairs(count):
    """Return so many different sentence pairs, the same ones every time."""
    phrases = list(noun_phrases())
    parts = random.Random(0).sample(list(itertools.product(phrases, VERBS.items(), phrases)), count)
    return [
        tuple(
            " ".join(" ".join(side).split()).capitalize() + "." for side in zip(*one, strict=True)
        )
        for one in parts
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--output_dir", help="keep the run here, not in a temporary folder")
    flags = parser.parse_args()
    pairs = synthetic_pairs(6008)
    unseen, corpus = pairs[:8], pairs[8:]
    has_gpu = any(gpu["index"] is not None for gpu in describe_hardware()["gpus"])
    print(f"Training on a synthetic corpus of {len(corpus):,} English-Italian pairs.", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "synthetic.tsv")
        table.write_text("".join(f"{english}\t{italian}\n" for english, italian in corpus))
        run = tfmgpu.train(
            problem="translate",
            train=[table],
            hparams_set="transformer_tiny",
            hparams={
                "hidden_size": 64,
                "filter_size": 256,
                "batch_size": 512,
                "learning_rate_schedule": "constant*linear_warmup*rsqrt_normalized_decay",
                "learning_rate_constant": 0.006,
                "learning_rate_warmup_steps": 100,
            },
            train_steps=700,
            eval_every=350,
            cpu_devices=None if has_gpu else 2,
            output_dir=flags.output_dir or Path(folder, "run"),
        )
        translations = run.predict([english for english, _ in unseen])

    print("\nSentences that the model has never seen:")
    right = 0
    for (english, italian), translation in zip(unseen, translations, strict=True):
        right += translation == italian
        print(
            f"  {english:44}{translation}"
            + ("" if translation == italian else f"  (not {italian})")
        )
    print(f"{right} of {len(unseen)} are correct.")
    return int(right < len(unseen))


if __name__ == "__main__":
    sys.exit(main())
