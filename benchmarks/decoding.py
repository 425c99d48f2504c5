"""Beam search in float32 on the CPU: tfmgpu beside CTranslate2, on the same Transformer.

    python benchmarks/decoding.py RUN sentences.txt

tfmgpu is timed from text to text, and CTranslate2 from tokens to tokens.
"""

import argparse
import os
import tempfile

import ctranslate2
from rounds import print_speeds, rate, take_turns

import tfmgpu

# CTranslate2's own rule for ending a search, and its penalty for length.
ITS_RULES = "early_stopping=true,length_penalty=plain,alpha=1"


def main(output_dir, file, rounds):
    tfmgpu.configure_devices(cpu_devices=1)
    sentences = [pair[0] for pair in tfmgpu.data.read_parallel(file, file)]
    run = tfmgpu.load(output_dir, precision="float32")
    source, target = run.encoders["inputs"], run.encoders["targets"]
    names = source.tokens()
    tokens = [[names[n] for n in source.encode(sentence)] for sentence in sentences]
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        tfmgpu.export(output_dir, folder, format="ctranslate2")
        peers = {
            "threads in a batch": ctranslate2.Translator(folder, intra_threads=cores),
            "a batch to a core": ctranslate2.Translator(
                folder, inter_threads=cores, intra_threads=1
            ),
        }

    def translate(peer):
        return peer.translate_batch(tokens, max_batch_size=64, beam_size=4)

    candidates = {
        "tfmgpu": lambda: run.predict(sentences),
        "tfmgpu, by CTranslate2's rules": lambda: run.predict(sentences, ITS_RULES),
        **{f"CTranslate2, {name}": lambda p=peer: translate(p) for name, peer in peers.items()},
    }
    timers = {name: rate(len(sentences), function) for name, function in candidates.items()}
    print_speeds("Sentences a second", take_turns(timers, rounds))

    ids = {token: number for number, token in enumerate(target.tokens())}
    theirs = [[ids[t] for t in one.hypotheses[0]] for one in translate(peers["threads in a batch"])]
    ours = run.predict(sentences, ITS_RULES)
    same = sum(a == target.decode(b).strip() for a, b in zip(ours, theirs, strict=True))
    print(f"By the same rules, {same:,} of {len(sentences):,} translations are the same.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output_dir", help="a run of a Transformer")
    parser.add_argument("file", help="sentences, one a line")
    parser.add_argument("--rounds", type=int, default=5)
    main(**vars(parser.parse_args()))
