import json
import math

import numpy as np
import pytest
import torch

import shapeprobe as sp
from shapeprobe.studies import words
from shapeprobe.studies.words import WORDS, construct_word_vectors

EXACT = {"abs": 1e-9}


def solve_analogy(vectors):
    return sp.analogy(sp.WordVectors(WORDS, vectors), "man", "king", "woman")


def test_the_constructed_words_are_exact():
    vectors = construct_word_vectors()
    assert solve_analogy(vectors)["answer"] == "queen" and solve_analogy(vectors)["residual"] == pytest.approx(
        0, **EXACT
    )
    gender, royalty = sp.direction(vectors[[1, 3]], vectors[[0, 2]]), sp.direction(vectors[2:], vectors[:2])
    assert gender.logits(vectors)[:, 0].tolist() == pytest.approx([-0.5, 0.5, -0.5, 0.5], **EXACT)
    check = sp.check_direction(vectors[[1, 3]], vectors[[0, 2]])
    assert (
        check.separation,
        check.parallel,
        check.left_after_projection,
        check.class_gap_after_projection,
    ) == pytest.approx((1, 1, 0, 0), **EXACT)
    assert sp.entanglement(gender, royalty) == pytest.approx(0, **EXACT)
    for edit, expected in ((gender.write, [1, 0, 3, 2]), (gender.reflect, [1, 0, 3, 2])):
        torch.testing.assert_close(edit(vectors), vectors[expected], atol=1e-9, rtol=0)
    torch.testing.assert_close(gender.erase(vectors)[0], gender.erase(vectors)[1], atol=1e-9, rtol=0)


@pytest.mark.parametrize("degrees", [1, 30, 90])
def test_rotation_residual_matches_closed_form(degrees):
    vectors = construct_word_vectors(degrees)
    expected = float((vectors[0] - vectors[1]).norm()) * 2 * math.sin(math.radians(degrees) / 2)
    assert solve_analogy(vectors)["residual"] == pytest.approx(expected, **EXACT)


def test_the_causal_inner_product_does_not_depend_on_the_basis():
    generator = torch.Generator().manual_seed(0)
    table, mixing = torch.randn(500, 6, generator=generator).double(), torch.randn(6, 6, generator=generator).double()
    names = [f"w{i}" for i in range(500)]
    spaces = [sp.WordVectors(names, rows) for rows in (table, table @ mixing + 3)]
    cosines = [sp.entanglement(v["w0"] - v["w1"], v["w2"] - v["w3"], metric=v.causal_metric) for v in spaces]
    assert cosines[0] == pytest.approx(cosines[1], abs=1e-5)
    torch.testing.assert_close(spaces[1].whitened().table.T.cov(correction=0), torch.eye(6).double(), atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def vector_files(tmp_path_factory):
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("vectors")
    stems = rng.standard_normal((30, 20))
    table = np.vstack(
        [
            stems,
            stems + 0.6 * rng.standard_normal(20) + 0.55 * rng.standard_normal((30, 20)),
            rng.standard_normal((3000, 20)),
        ]
    )
    names = (
        [f"stem{i}" for i in range(30)]
        + [f"stem{i}s" for i in range(30)]
        + [f"STEM{i}" for i in range(5)]
        + [f"w{i}" for i in range(2995)]
    )
    table = table.astype(np.float32)
    lines = [" ".join([name, *map(str, row)]) for name, row in zip(names, table, strict=True)]
    (directory / "glove.txt").write_text("\n".join(lines))
    questions = [f"Stem{i} stem{i}s stem{j} stem{j}s" for i in range(30) for j in range(30) if i != j]
    (directory / "questions.txt").write_text(
        "\n".join([": first", *questions[:400], "a b c d", ": second", *questions[400:]])
    )
    return directory, np.char.lower(names), table, [question.lower().split() for question in questions]


def test_scores_agree_with_a_direct_computation(vector_files, run):
    directory, names, table, questions = vector_files
    arguments = ("--model", directory / "glove.txt", "--questions", directory / "questions.txt", "--json")
    actual = json.loads(run("analogy", *arguments)[1])
    unit, correct = table / np.linalg.norm(table, axis=1, keepdims=True), []
    for *inputs, answer in questions:
        a, b, c = (unit @ unit[(names == word).argmax()] for word in inputs)
        additive, multiplicative = b - a + c, (1 + b) / 2 * (1 + c) / 2 / ((1 + a) / 2 + 1e-6)
        penalty = 1e9 * np.isin(names, inputs)
        correct.append([names[s.argmax()] == answer for s in (additive - penalty, additive, multiplicative - penalty)])
    excluding, including, multiplied = np.mean(correct, 0)
    assert 0.2 < excluding < 0.95 and (actual["questions"], actual["skipped"]) == (870, 1)
    assert (
        actual["accuracy_excluding_inputs"],
        actual["accuracy_including_inputs"],
        actual["3cosmul"]["accuracy_excluding_inputs"],
        actual["sections"][0]["accuracy_excluding_inputs"],
    ) == pytest.approx((excluding, including, multiplied, np.mean(correct[:400], 0)[0]), abs=1e-5)


def test_an_unknown_word_lists_near_spellings(vector_files, run):
    status, _, errors = run("analogy", "--model", vector_files[0] / "glove.txt", "stem1", "stem1s", "stemm2")
    assert status == 2 and "'stemm2' is not in the vocabulary; near spellings: stem2" in errors


def test_gpt2_accuracy_on_word2vec_questions_matches_reference(outside_data):
    scores = sp.score_analogies("openai-community/gpt2", outside_data / "analogies" / "questions-words.txt")
    assert (
        scores["questions"],
        round(scores["accuracy_excluding_inputs"], 3),
        round(scores["accuracy_including_inputs"], 3),
    ) == (10885, 0.788, 0.112)


def test_page_residual_and_cosine_match_the_library(browser, tmp_path):
    page = browser.new_page()
    study = words.run_study("openai-community/gpt2")
    page.goto(study.save(tmp_path).as_uri())
    witness, slider = page.locator("#constructed .witness"), page.locator("#constructed .tilt")
    assert "holds" in witness.inner_text()
    for _ in range(30):
        slider.press("ArrowRight")
    vectors = construct_word_vectors(30)
    cosine = sp.entanglement(sp.direction(vectors[[1, 3]], vectors[[0, 2]]), sp.direction(vectors[2:], vectors[:2]))
    assert "FAILS" in witness.inner_text() and "rgb(229, 72, 77)" in witness.get_attribute("style")
    assert float(witness.get_attribute("data-residual")) == pytest.approx(solve_analogy(vectors)["residual"], **EXACT)
    assert float(witness.get_attribute("data-cosine")) == pytest.approx(cosine, **EXACT)
    real = solve_analogy(torch.tensor(study.data["real"], dtype=torch.float64))["residual"]
    assert (
        float(page.locator("#real .witness").get_attribute("data-residual")) == pytest.approx(real, **EXACT)
        and real > 1
    )
