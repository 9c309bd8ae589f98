"""Benchmark capturing every layer against other tools, used as documented. Timings exclude model loading."""

import json
import tempfile
from collections import Counter
from pathlib import Path

import pandas as pd
import torch
from common import (
    DATA,
    GPT2,
    PEERS,
    SMOL,
    check_available,
    load_sentences,
    print_comparison,
    run_peer_script,
    time_call,
)

import shapeprobe as sp
from shapeprobe.core.numerics import apply_linear

SAMPLE_SIZE = 256


def compare_capture(name, texts, peak):
    """Time the capture of ``texts``. Peers run on an evenly spaced sample, and their times are extrapolated."""
    model, sample = sp.load(name), texts[:: len(texts) // SAMPLE_SIZE][:SAMPLE_SIZE]
    sp.capture(model, texts[:2], cache=False)
    sample_seconds = time_call(lambda: sp.capture(model, sample, cache=False))[0]
    capture_seconds, activations = time_call(lambda: sp.capture(model, texts, cache=False))
    network = model.body
    tokens, sample_tokens = (sum(map(len, network.tokenizer(subset)["input_ids"])) for subset in (texts, sample))
    embeddings = network.module.get_input_embeddings().weight.numel()
    weights = sum(p.numel() for p in network.module.parameters() if p.ndim == 2) - embeddings
    print(
        f"{name}, {len(texts)} texts: as fast as {2 * weights * tokens / capture_seconds / peak:.0%} of the"
        " matrix-product"
        " peak, counting shared tokens"
    )
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "texts.json").write_text(json.dumps(sample))
        for peer, seconds in run_peer_script("capture", name, Path(directory) / "texts.json").items():
            print_comparison(
                "  capture",
                capture_seconds,
                peer,
                seconds * tokens / sample_tokens,
                f"on the sample alone {seconds / sample_seconds:.1f}×",
            )
    return activations


def main():
    if not check_available(PEERS):
        return
    x = torch.randn(2048, 2048)
    peak = 2 * 2048**3 / time_call(lambda: apply_linear(x, x), repeats=8)[0]
    print(
        f"Matrix-product peak: {peak / 1e9:.0f} GFLOP/s; torch's default kernel"
        f" {2 * 2048**3 / time_call(lambda: x @ x, 4)[0] / 1e9:.0f}"
    )
    table = load_sentences()
    activations = compare_capture(GPT2, table["text"].tolist(), peak)
    seconds, findings = time_call(lambda: sp.explain(activations, table))
    print(
        f"  explaining its {len(activations)} sites: {seconds:.0f} s; {Counter(finding.shape for finding in findings)}"
    )
    if check_available(DATA / "truth"):
        files = [DATA / "truth" / f"{name}.csv" for name in ("cities", "neg_cities")]
        compare_capture(SMOL, pd.concat(map(pd.read_csv, files))["statement"].tolist(), peak)


if __name__ == "__main__":
    main()
