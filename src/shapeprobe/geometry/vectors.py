"""The geometry of several numeric columns fitted jointly: a simplex, a sphere or a plane."""

from torch import Tensor

from shapeprobe.core.text import join_names
from shapeprobe.geometry import plane, sphere
from shapeprobe.geometry.manifold import ManifoldLayout
from shapeprobe.geometry.placement import GeometrySample
from shapeprobe.geometry.plot_data import build_vector_plot
from shapeprobe.geometry.regression import TermThresholds
from shapeprobe.geometry.results import Geometry, Kind

# Curvature is reported if it explains this many times ``margin`` of the variance.
_MIN_CURVATURE_MARGINS = 10


def are_probabilities(values: Tensor) -> bool:
    """Return whether each row of ``[rows, columns]`` ``values`` is non-negative and sums to 1, within rounding."""
    return bool((values >= 0).all() and ((values.sum(1) - 1).abs() <= 0.005 * values.shape[1]).all())


def fit_vector_geometry(
    sample: GeometrySample, columns: tuple[str, ...], thresholds: TermThresholds
) -> Geometry | None:
    means, flat = sample.means, plane.Flat.from_values(sample.fit.values)
    features, globes = flat.compute_features(means.values), sphere.list_globe_layouts(means.values)
    if len(features) < 4 * (features.shape[1] + 2) or not means.whitened.shape[1]:
        return None
    layout: ManifoldLayout
    kind: Kind
    for layout in globes:
        fit = means.fit(layout.compute_features(means.values))
        if sphere.is_sphere(layout, fit, means, thresholds):
            latitude, longitude = columns[:: -1 if layout.latitude else 1]
            kind, dims = "sphere", 3
            description = f"on a sphere, with {latitude} from pole to pole and {longitude} round the equator"
            break
    else:
        layout, fit = flat, means.fit(features)
        dims = fit.estimate_dims(thresholds)
        names = join_names(list(columns)) if len(columns) <= 6 else f"{len(columns)} columns"
        if dims == 1:
            kind, description = "line", f"on a line, for {names} together"
        elif are_probabilities(means.values) and dims == len(columns) - 1:
            kind, description = "simplex", f"inside a simplex whose corners are {names}"
        else:
            kind, description = "plane", f"on a map of {names} together"
        gain = fit.compute_gain(plane.compute_quadratic_features(features)[None])
        if (
            gain.p < thresholds.alpha
            and gain.variance > _MIN_CURVATURE_MARGINS * thresholds.margin * fit.explained_variance
        ):
            description += ", somewhat bent"
    p = float(means.null_fit.compute_gain(layout.compute_features(means.values)[None]).p) * (1 + len(globes))
    if p > thresholds.alpha:
        return None
    coefficients = sample.fit_coefficients(layout.compute_features(means.values))
    manifold = sample.build_manifold(layout, coefficients)
    if sample.fails_held_out_test(manifold):
        return None
    linear_fit = means.fit(features)
    return Geometry(
        kind=kind,
        dims=dims,
        **sample.summarise_variance(layout, coefficients, adjusted=True),
        line_variance=sample.measure_variance(
            flat.restrict_to_line(linear_fit.leading_combination), adjusted=True
        ).value,
        p_value=p,
        description=description,
        manifold=manifold,
        columns=list(columns),
        held_out=sample.rows.has_test_rows,
        picture=build_vector_plot(layout, fit, columns, kind == "simplex"),
    )
