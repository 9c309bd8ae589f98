"""The contract test for shapes. Call ``check_shape`` on a custom shape from your own tests."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from shapeprobe.analysis.reader import Reader, load_reader
from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.analysis.sites.options import Options
from shapeprobe.analysis.sites.samples import build_folds
from shapeprobe.analysis.sites.site import Site
from shapeprobe.core.numerics import Random
from shapeprobe.data.readers.tables import Table
from shapeprobe.shapes import FittedShape, Shape
from shapeprobe.shapes.problem import Problem


def _assert_condition(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _fit_shape(shape: Shape, site: Site, concept: str) -> FittedShape:
    problem = Problem(build_folds(site).sample(0), concept)
    coarse_fit = shape.fit(problem)
    if (fitted := coarse_fit and shape.polish(problem, coarse_fit)) is None:
        raise AssertionError(f"fit or polish of {shape!r} returned None for the concept {concept!r}")
    return fitted


def check_shape(shape: Shape, x: Any, labels: Table, concept: str, *, imposable: bool = True) -> None:
    """Check that a shape satisfies the contract for fitting, reading, editing, saving and training.

    Parameters
    ----------
    shape
        An instance of the shape.
    x
        ``rows × width`` activations that encode the concept in this shape, with little noise.
    labels
        A table or a mapping of columns, with a row for each of ``x``.
    concept
        The column to fit.
    imposable
        Also check the shape's training loss, if it has one.

    Raises
    ------
    AssertionError
        With a message that describes the failed check.

    Examples
    --------
    >>> from shapeprobe.testing import check_shape
    >>> check_shape(sp.shapes.Band(), acts["layer"], labels, "inside")
    """
    dataset = Dataset.load({"site": x}, labels, Options(device="cpu"))
    site, rng_state = Site(dataset, "site"), torch.get_rng_state()
    fitted = _fit_shape(shape, site, concept)
    rows = site.get_rows("test", [0])
    x_test, target = site.take_rows(rows), dataset.columns[concept][rows]
    logits = fitted.logits(x_test)

    _assert_condition(
        logits.shape == (len(x_test), target.output_count), f"logits must be rows × outputs, not {tuple(logits.shape)}"
    )
    _assert_condition(target.score(logits) > 0.85, f"the held-out score {target.score(logits):.2f} must exceed 0.85")
    _assert_condition(
        torch.allclose(fitted.logits(x_test[:1]), logits[:1], atol=1e-2, rtol=1e-2),
        "a row's logits depend on its batch",
    )
    _assert_condition(
        torch.equal(_fit_shape(shape, Site(dataset, "site"), concept).logits(x_test), logits),
        "fit is not deterministic",
    )
    _assert_condition(torch.equal(torch.get_rng_state(), rng_state), "fitting uses the global random state")
    _assert_condition(fitted.dims >= 1 and fitted.describe().strip(), "dims must be positive and describe() non-empty")

    expected = target.values.roll(1)
    edited = fitted.write(x_test, target.to_original_units(expected))
    predicted = target.predict_values(fitted.logits(edited))
    _assert_condition(
        ((predicted - expected).abs() < 0.15).float().mean() > 0.93,
        "predictions after write() differ from the written values",
    )
    change = (edited - x_test) @ build_folds(site).sample(0).basis.whiten
    _assert_condition(
        torch.linalg.matrix_rank(change, rtol=1e-3) <= fitted.dims, f"the edit's rank exceeds dims={fitted.dims}"
    )

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "reader.safetensors"
        Reader.calibrated(fitted, "site", {}, x_test, target).save(path)
        _assert_condition(
            torch.allclose(load_reader(path, shapes=[type(shape)]).logits(x_test), logits, atol=1e-2),
            "logits differ after saving and loading the reader",
        )
    if imposable and "impose" in shape.abilities:
        _check_training_loss(shape, dataset, concept)


def _check_training_loss(shape: Shape, dataset: Dataset, concept: str) -> None:
    """Check that points optimised on ``shape.impose`` encode ``concept`` in that shape."""
    target = dataset.columns[concept]
    others = {name: column for name, column in dataset.columns.items() if name != concept}
    random = Random(0)
    points = random.normal(len(target), shape.size).requires_grad_()
    for _ in range(40):
        gradient = torch.autograd.grad(shape.impose(points, target, others), points)[0]
        points = (points - 0.04 * len(points) * gradient).detach().requires_grad_()
    x = torch.cat([points.detach(), random.normal(len(target), 3)], 1) + 0.01 * random.normal(
        len(target), shape.size + 3
    )
    site = Site(Dataset.from_labels(type(dataset.activations)({"site": x}), dataset.labels, dataset.options), "site")
    score = target.score(_fit_shape(shape, site, concept).logits(x))
    _assert_condition(score > 0.85, f"the score {score:.2f} of points trained on impose() must exceed 0.85")
