"""Files saved by release 0.1.0 load with the values that it read from them; see fixtures/make_v1.py."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import shapeprobe as sp
from shapeprobe.studies.othello.checkpoint import load_gpt

V1 = Path(__file__).parents[1] / "fixtures" / "v1"
EXPECTED = dict(np.load(V1 / "expected.npz"))
READERS = [name.removesuffix("/score") for name in EXPECTED if name.endswith("/score")]


@pytest.mark.parametrize("suffix", ["", ".npz"])
@pytest.mark.parametrize("name", ["store", "token-store"])
def test_activations_match_saved_values(name, suffix):
    acts = sp.Activations.open(V1 / f"{name}{suffix}")
    for site in ("embed", "block0-embed"):
        np.testing.assert_array_equal(acts[site], EXPECTED[f"{name}/{site}"])
    np.testing.assert_array_equal(acts.tokens, EXPECTED.get(f"{name}/tokens"))


def test_store_is_explained_with_its_labels():
    """The label is the last token, which the embedding determines."""
    assert sp.explain(V1 / "store", V1 / "texts.csv", sites="embed")[0].linear_accuracy == 1


@pytest.mark.parametrize("code", READERS)
def test_readers_reproduce_saved_scores(code):
    reader, x = sp.load_reader(V1 / "readers" / f"{code}.safetensors"), EXPECTED[f"{code}/x"]
    np.testing.assert_allclose(reader.logits(x).cpu(), EXPECTED[f"{code}/logits"], rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(reader.score(x).iloc[:, -1], EXPECTED[f"{code}/score"], rtol=1e-3, atol=1e-3)


def test_reader_accepts_activations_from_its_model():
    captured = sp.capture(V1 / "model", pd.read_csv(V1 / "texts.csv")["text"], sites="embed", pool="last")
    for acts in (V1 / "store", captured):
        logits = sp.load_reader(V1 / "dog.safetensors").logits(acts).cpu()
        np.testing.assert_allclose(logits, EXPECTED["dog"], rtol=1e-3, atol=1e-3)


def test_findings_load_and_compare():
    written = json.loads((V1 / "findings" / "findings.json").read_text())["findings"][0]
    row = sp.compare(V1 / "findings", V1 / "findings" / "findings.json").iloc[0]
    assert (row["shape_a"], row["dims_a"], row["accuracy_b"]) == ("gated", 2, written["accuracy"])
    logits = sp.load_reader(V1 / "findings").logits(EXPECTED["xor/x"]).cpu()
    np.testing.assert_allclose(logits, EXPECTED["xor/logits"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["sculpted-state", "sculpted-update"])
def test_sculpted_models_reproduce_saved_logits(name):
    logits = sp.capture(V1 / name, EXPECTED["sculpted/x"])["logits"]
    np.testing.assert_allclose(logits, EXPECTED[f"{name}/logits"], rtol=1e-3, atol=1e-3)


def test_othello_checkpoint_reproduces_saved_logits():
    model, training = load_gpt(V1 / "othello.safetensors")
    with torch.no_grad():
        np.testing.assert_allclose(model(torch.tensor([[20, 19, 18]])), EXPECTED["othello"], atol=1e-5)
    assert training == {"steps": 0}
