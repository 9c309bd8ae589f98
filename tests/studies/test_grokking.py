import pytest

from shapeprobe.studies.grokking.study import run_study


def test_grokking_forms_circles_whose_rotation_changes_the_sum():
    study = run_study(modulus=41, steps=(100, 2000))
    early, late = study.data["timeline"]["findings"]
    assert early["geometry"] is None or early["geometry"]["variance_explained"] < 0.2
    assert late["geometry"]["kind"] == "torus" and study.summary["test_accuracy"] > 0.99
    assert set(study.summary["fourier_frequencies"]) <= set(study.summary["frequencies"])
    assert len(study.summary["frequencies"]) <= len(study.summary["fourier_frequencies"]) + 3
    edits = study.summary["edit_accuracy"]
    assert edits["geometry"] > 0.95 and max(edits["best_direction"], edits["random"]) == pytest.approx(0, abs=0.1)
