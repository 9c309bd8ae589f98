from types import SimpleNamespace

from shapeprobe.shapes.details import Details
from shapeprobe.studies import calendar


def test_table_merges_equal_layers_and_normalises_order():
    names = calendar.CYCLES["weekday"]
    backward = [*names[4::-1], *names[:4:-1]]
    layers = [("linear", None, 0.9), *[("angular", backward, score) for score in (1, 0.98, 1)]]
    findings = [
        SimpleNamespace(site=f"block{k}", shape=shape, details=Details(order=order), accuracy=score, linear_accuracy=1)
        for k, (shape, order, score) in enumerate(layers)
    ]
    assert calendar._build_table(findings, names)[1:] == [
        ["block0", "linear", "0.900", "1.000", ""],
        ["block1 to block3", "angular", "0.980 to 1.000", "1.000", ", ".join(names)],
    ]
