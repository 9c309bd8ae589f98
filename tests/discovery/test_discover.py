import json

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import RingNetwork, generate_ring_data
from sklearn.metrics import roc_auc_score
from torch import nn

import shapeprobe as sp

ROW_COUNT, WIDTH = 2000, 16


def embed_codes(codes, noise=0.15, seed=0, width=WIDTH):
    """Embed each column of ``codes`` along a random, non-orthogonal direction, and add Gaussian ``noise``."""
    rng = np.random.default_rng(seed)
    directions = rng.standard_normal((codes.shape[1], width)) / width**0.5
    return (codes @ directions + noise * rng.standard_normal((len(codes), width))).astype(np.float32)


def sample_bits(*probabilities, rows=ROW_COUNT, seed=1):
    return (np.random.default_rng(seed).random((rows, len(probabilities))) < probabilities).astype(int)


def compute_best_auroc(label, coordinates):
    return max(abs(roc_auc_score(label, column) - 0.5) + 0.5 for column in coordinates.T)


@pytest.fixture(scope="module")
def planted():
    codes = sample_bits(0.5, 0.3, 0.1, rows=2 * ROW_COUNT)
    codes[:, 1] = np.where(sample_bits(0.3, rows=2 * ROW_COUNT, seed=2)[:, 0], codes[:, 0], codes[:, 1])
    x = embed_codes(2 * codes)
    labels = {"a": codes[:ROW_COUNT, 0], "either": codes[:ROW_COUNT, 0] ^ codes[:ROW_COUNT, 1]}
    labels["text"] = [
        f"row {row} is quite {'rare' if rare else 'plain'} here" for row, rare in enumerate(codes[:ROW_COUNT, 2])
    ]
    return sp.discover({"h": x[:ROW_COUNT]}, labels), x, codes, labels


def test_discover_recovers_correlated_variables_without_their_sums(planted):
    discovery, x, codes, _ = planted
    assert len(discovery) == 3 and not discovery.structures
    assert min(compute_best_auroc(code, discovery.coordinates(x[ROW_COUNT:])) for code in codes[ROW_COUNT:].T) > 0.999
    assert [v.least_clarity for v in discovery] == sorted((v.least_clarity for v in discovery), reverse=True)


def test_labels_annotate_variables_without_affecting_search(planted):
    discovery, x, _, _ = planted
    assert np.array_equal(sp.discover(x[:ROW_COUNT]).coordinates(x), discovery.coordinates(x))
    rare = min(discovery, key=lambda variable: variable.levels[1].share)
    assert rare.levels[1].words == ["rare"] and "rare" in rare.levels[1].examples[0] and rare.match is None
    single, xor = discovery.column_matches
    assert (single.column, discovery.find(single.variables[0]).match.column, single.agreement) == (
        "a",
        "a",
        pytest.approx(1, abs=0.01),
    )
    assert xor.column == "either" and len(xor.variables) == 2 and rare.name not in xor.variables


def test_saved_variable_reader_predicts_and_edits(planted, tmp_path):
    discovery, x, _, _ = planted
    discovery.save(tmp_path)
    reader, before = sp.load_reader(tmp_path, concept="v2"), discovery.columns(x)
    assert np.array_equal(reader.predict(x), before["v2"])
    assert pd.read_csv(tmp_path / "columns.csv").equals(before[:ROW_COUNT].astype(int))
    assert (discovery.columns(reader.write(x))["v2"] != before["v2"]).all()
    assert json.loads((tmp_path / "variables.json").read_text())["variables"][1]["name"] == "v2"


def test_explain_reports_label_as_xor_of_variables(planted):
    discovery, x, _, labels = planted
    finding = sp.explain({"h": x[:ROW_COUNT]}, {"either": labels["either"]}, discover=True)[0]
    assert " XOR ".join(discovery.column_matches[1].variables) in finding.sentence
    assert finding.shape == "gated" and set(finding.context) <= set(finding.evidence.as_variables.variables)


@pytest.mark.parametrize("seed", [0, 2])
def test_ordinal_levels_form_one_variable(seed, tmp_path):
    level = np.random.default_rng(seed).integers(3, size=ROW_COUNT)
    (variable,) = sp.discover(x := embed_codes(2.0 * level[:, None], seed=seed))
    variable.reader.save(tmp_path / "v.safetensors")
    reader = sp.load_reader(tmp_path / "v.safetensors")
    assert abs(np.corrcoef(reader.predict(x), level)[0, 1]) > 0.999
    assert (reader.predict(reader.write(x, to=1)) == 1).all()


def test_one_hot_classes_yield_variables_and_no_structure():
    classes = np.eye(5)[np.random.default_rng(0).integers(5, size=ROW_COUNT)]
    discovery = sp.discover(x := embed_codes(3 * classes))
    assert len(discovery) == 5 and not discovery.structures
    assert min(compute_best_auroc(indicator, discovery.coordinates(x)) for indicator in classes.T) > 0.999


def test_masked_split_is_detected_within_parent_level():
    rng = np.random.default_rng(0)
    occupied, mine = sample_bits(0.3, 0.5, rows=6000).T
    x = rng.standard_normal((6000, 12))
    x[:, 0] = 8 * occupied + x[:, 0]
    x[:, 1] = np.where(occupied, 4 * mine - 2 + 0.9 * x[:, 1], 1.3 * x[:, 1])
    discovery = sp.discover(x)
    columns = discovery.columns()
    for side in (mine, 1 - mine):
        assert max(np.mean(columns[name] == side * occupied) for name in columns) > 0.97


def generate_null_cases():
    rng = np.random.default_rng(3)
    mixing, zipf_weights = rng.standard_normal((32, 32)), 1 / np.arange(1, 61)
    normal = rng.standard_normal((1500, 32))
    yield "heavy tails", rng.standard_t(2, (1500, 32)) @ mixing
    yield "rows of many sizes", normal @ mixing * rng.lognormal(0, 1, (1500, 1))
    yield "sparse units", np.maximum(normal @ mixing - 4, 0)
    yield "outliers", normal + 1e4 * (np.arange(1500) < 12)[:, None]
    yield "copies", normal[rng.choice(60, 1500, p=zipf_weights / zipf_weights.sum())]
    yield (
        "tokens",
        normal[rng.choice(60, 1500, p=zipf_weights / zipf_weights.sum())] + 0.3 * rng.standard_normal((1500, 32)),
    )
    yield "wide", rng.standard_normal((200, 1000))
    yield "constant", np.ones((100, 4))
    yield "one unit", normal[:, :1]


@pytest.mark.parametrize(("name", "x"), list(generate_null_cases()), ids=[name for name, _ in generate_null_cases()])
def test_null_distributions_yield_no_variables(name, x, tmp_path):
    discovery = sp.discover(x)
    assert not discovery and not discovery.structures and discovery.coordinates(x[:3]).shape == (3, 0)
    assert "No variable" in discovery.save(tmp_path).read_text()


def test_radius_variable_is_detected_with_its_effect():
    x, labels = generate_ring_data(copy=False)
    model = RingNetwork()
    discovery = sp.discover(sp.capture(model, x, sites="state"), labels, model=model, inputs=x)
    (shell,) = discovery.structures
    radius = discovery.find(shell.variables[0])
    assert (shell.kind, radius.kind, radius.match.column) == ("shell", "radius", "outer")
    assert radius.effect.output == "0" and radius.effect.share == pytest.approx(1, abs=0.1)
    with pytest.raises(sp.InputError, match="does not give the saved activations"):
        sp.discover({"state": x}, model=model, inputs=x[::-1].copy())


def test_unused_variable_has_no_effect():
    used, unused = sample_bits(0.5, 0.3).T
    x = np.random.default_rng(0).standard_normal((ROW_COUNT, 4)).astype(np.float32)
    x[:, 0] += 8 * used
    x[:, 1] += 8 * unused
    model = nn.Sequential(nn.Identity(), nn.Linear(4, 1, bias=False))
    model[1].weight.data = torch.tensor([[1.0, 0, 0, 0]])
    discovery = sp.discover({"0": x}, {"used": used, "unused": unused}, model=model, inputs=x)
    effects = {variable.match.column: variable.effect for variable in discovery}
    assert effects["used"].share > 0.9 and effects["used"].interval[0] > 0
    assert effects["unused"].share < 0.2 and effects["unused"].interval[0] <= 0


@pytest.mark.parametrize(("angle_count", "kind"), [(7, "loop"), (10_000, "ring")])
def test_continuous_ring_is_distinguished_from_cluster_loop(angle_count, kind):
    angle = 2 * np.pi * np.random.default_rng(0).integers(angle_count, size=ROW_COUNT) / angle_count
    x = np.random.default_rng(1).standard_normal((ROW_COUNT, 12))
    x[:, :2] += 10 * np.stack([np.cos(angle), np.sin(angle)], 1)
    discovery = sp.discover(x)
    (ring,) = discovery.structures
    assert ring.kind == kind and (kind == "loop" or not discovery)
    steps = np.diff([angle[member.rows[0]] for member in ring.members]) * angle_count / (2 * np.pi)
    assert len(ring.members) == 7 * (kind == "loop") and len(set(steps.round() % 7)) <= 1


def test_loop_of_single_rows_is_detected_in_noise():
    rng, angle = np.random.default_rng(0), 2 * np.pi * np.arange(12) / 12
    x = rng.standard_normal((600, 64))
    x[:12] = 0.25 * x[:12] + rng.standard_normal(64) + 0.4 * np.c_[np.cos(angle), np.sin(angle)] @ x[-2:]
    x[12:22] = 0.3 * x[12:22] + rng.standard_normal(64)
    (loop,) = sp.discover(x).structures
    steps = np.diff([member.rows[0] for member in loop.members]) % 12
    assert loop.kind == "loop" and loop.settled and steps.tolist() in ([1] * 11, [11] * 11)


def test_variables_are_matched_across_sites(tmp_path, run):
    first, second = sample_bits(0.5, 0.4).T
    arrays = {
        "early": embed_codes(2 * np.c_[first, second]),
        "late": embed_codes(2 * np.c_[first, first ^ second], seed=1),
    }
    sp.Activations(arrays).save(tmp_path / "store")
    status, out, _ = run("discover", tmp_path / "store", "--json")
    document = json.loads(out)
    assert status == 0 and sorted(len(variable["twins"]) for variable in document["variables"]) == [0, 0, 1, 1]
    assert {structure["kind"] for structure in document["structures"]} == {"signs"}


def test_search_timeout_is_reported(planted):
    discovery = sp.discover(planted[1], seconds=1e-4)
    assert (
        not discovery.searches[0].finished
        and "the time ran out" in discovery.to_json()
        and planted[0].searches[0].finished
    )


@pytest.mark.parametrize(
    ("x", "keywords", "message"),
    [
        (np.ones((20, 3)), {}, "at least 50"),
        (np.full((99, 3), np.nan), {}, "NaN or inf in row 0"),
        (np.ones((99, 3)), {"labels": {"a": [0, 1]}}, "99"),
        (np.ones((99, 3)), {"group": "pair"}, "needs labels"),
        (np.ones((99, 3)), {"model": nn.Identity()}, "inputs"),
    ],
)
def test_invalid_input_raises_input_error(x, keywords, message):
    with pytest.raises(sp.InputError, match=message):
        sp.discover(x, **keywords)


def test_report_expands_linked_variable_and_escapes_html(browser, tmp_path):
    codes = sample_bits(0.5, 0.2, rows=600)
    texts = [f"<img src=x onerror=document.title='run'> number {row}" for row in range(600)]
    path = sp.discover(embed_codes(3 * codes), {"text": texts, "<b>a</b>": codes[:, 0]}).save(tmp_path)
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto(path.as_uri())
    page.click("a[href='#v2']")
    page.wait_for_selector("#v2[open] .plot[data-drawn]")
    assert "<img src=x" in page.inner_text("#v2") and not page.query_selector("main img, main td b")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.close()


def test_discover_recovers_puzzle_features_and_shell(outside_data):
    directory = outside_data / "puzzle"
    table = pd.read_json(directory / "test.jsonl", lines=True)
    labels = pd.DataFrame(table["labels"].tolist(), columns=json.loads((directory / "feature_names.json").read_text()))
    acts = sp.capture("sentence-transformers/all-MiniLM-L6-v2", table["text"], head=directory / "model.pt", sites="h2")
    discovery = sp.discover(acts, labels)
    assert min(compute_best_auroc(labels[name], discovery.coordinates(acts)) for name in labels) > 0.97
    assert (
        discovery.structures[0].kind == "shell"
        and discovery.find(discovery.structures[0].variables[0]).match.column == "country"
    )
