import json

import numpy as np
import pytest
from laid_out import embed_points, make_circle, standardise_column

import shapeprobe as sp

VALUES = np.arange(300)
X = embed_points(np.c_[standardise_column(VALUES), make_circle(VALUES, 10)], width=8, noise=0.03)


def test_helix_has_linear_verdict_and_is_reported_plotted_and_saved(tmp_path):
    order = np.random.default_rng(0).permutation(len(VALUES))
    findings = sp.explain({"s": X[order]}, {"n<b>": VALUES[order], "late": VALUES[order] >= 150})
    finding = findings.find("s", "n<b>")
    assert finding.shape == "linear" and "helix" in finding.sentence and "period 10" in repr(findings)
    assert findings.to_frame()["geometry"].fillna("").tolist() == ["helix", ""]
    page = findings.save(tmp_path).read_text(encoding="utf-8")
    assert "Period 10" in page and "n<b>" not in page
    written = [record["geometry"] for record in json.loads((tmp_path / "findings.json").read_text())["findings"]]
    assert (
        written[1] is None and {"kind", "dims", "periods", "variance_explained", "line_variance"} <= written[0].keys()
    )
    loaded = sp.load_reader(tmp_path, concept="n<b>").geometry
    assert loaded.to_dict() == finding.geometry.to_dict()
    assert loaded.write({"s": X}, 42).equal(finding.geometry.write(X, 42))
    findings.figure("s/n<b>/geometry").save(tmp_path / "helix.svg")
    assert all(word in (tmp_path / "helix.svg").read_text() for word in ("Trend", "Period 10", "Spectrum"))


def test_held_out_rows_can_reject_but_not_alter_layout():
    test = np.random.default_rng(0).random(300) < 0.3

    def fit_with_test_rows(rows):
        return sp.explain({"s": np.where(test[:, None], rows, X)}, {"n": VALUES}, split=test)[0].geometry

    reference = fit_with_test_rows(X)
    perturbed = fit_with_test_rows(X + embed_points(make_circle(VALUES, 7), seed=1, width=8, noise=0))
    assert perturbed.periods == reference.periods and perturbed.manifold.loadings.equal(reference.manifold.loadings)
    assert perturbed.variance_explained < reference.variance_explained - 0.1
    assert fit_with_test_rows(-X) is None


def test_embedding_with_few_values_is_fitted_without_hold_out():
    values = np.arange(24).repeat(12)
    x = embed_points(make_circle(np.arange(24), 24), width=8, noise=0.02)[values]
    geometry = sp.explain({"s": x}, {"hour": values})[0].geometry
    assert geometry.periods == pytest.approx([24]) and not geometry.held_out and "none held out" in geometry.sentence


@pytest.mark.parametrize(("steps", "shape", "kind"), [(7, "angular", "loop"), (9, "linear", "curve")])
def test_classes_are_angular_only_if_loop_is_closed(steps, shape, kind):
    class_indices = np.arange(7).repeat(40)
    x = embed_points(make_circle(class_indices, steps), width=6, noise=0.05)
    finding = sp.explain({"s": x}, {"class": np.array(list("abcdefg"))[class_indices]})[0]
    assert (finding.shape, finding.geometry.kind) == (shape, kind)


def test_numeric_family_is_fitted_jointly_and_superposition_is_reported():
    coordinates = np.random.default_rng(0).normal(size=(600, 2))
    findings = sp.explain(
        {"s": embed_points(coordinates, width=6, noise=0.05)},
        {"x": coordinates[:, 0], "y": coordinates[:, 1]},
        families={"map": ["x", "y"]},
    )
    assert (findings[0].geometry.kind, findings[0].geometry.dims) == (
        "plane",
        2,
    ) and findings.summary.superposition is None
    is_active = np.random.default_rng(0).integers(3, size=(900, 1)) == np.arange(3)
    is_active &= np.random.default_rng(1).random((900, 1)) < 0.7
    x = embed_points(is_active @ make_circle(np.arange(3), 3), width=6, noise=0.02)
    superposed = sp.explain({"s": x}, dict(zip("abc", is_active.T, strict=True)))
    assert superposed.summary.superposition["s"].dims == 2 and "superposition in 2 dimensions" in repr(superposed)
