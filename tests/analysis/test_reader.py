import numpy as np
import pytest
import torch

import shapeprobe as sp

X = np.random.default_rng(0).standard_normal((3000, 4)).astype(np.float32)


def fit_reader(labels):
    return sp.explain({"s": X}, {"y": labels})[0].reader


def test_write_accepts_class_names_and_index_tensors():
    fitted = fit_reader(1 + (X[:, 0] > -0.4).astype(int) + (X[:, 0] > 0.4))
    for to, index in ((1, 0), ("1", 0), (3.0, 2), (np.full(len(X), 2), 1), (torch.tensor(2), 2)):
        assert (fitted.predict(fitted.write(X, to=to)) == index).all()
    with pytest.raises(sp.InputError, match="no y class 0; available: 1, 2, 3"):
        fitted.write(X, to=0)


def test_edits_accept_site_mappings():
    fitted = fit_reader(X[:, 0] > 0)
    for edit in (fitted.write, fitted.erase, fitted.reflect):
        assert torch.equal(edit({"s": X}), edit(X))


@pytest.mark.parametrize("positive", ["harmful", "safe"])
def test_flagging_requires_explicit_positive_class(positive, tmp_path):
    labels = np.where(X[:, 0] + 0.5 * np.random.default_rng(1).standard_normal(len(X)) > 0, "harmful", "safe")
    fit_reader(labels).save(tmp_path / "reader.safetensors")
    fitted = sp.load_reader(tmp_path / "reader.safetensors")
    with pytest.raises(sp.InputError, match=r"say which class to flag.*harmful, safe"):
        fitted.score(X, false_positive_rate=0.05)
    flagged = fitted.score(X, false_positive_rate=0.05, positive=positive)["flagged"]
    assert (
        flagged[labels != positive].mean() == pytest.approx(0.05, abs=0.03) and flagged[labels == positive].mean() > 0.5
    )
