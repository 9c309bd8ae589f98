"""Calibrated readers and their serialization."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from shapeprobe.analysis.provenance import check_provenance
from shapeprobe.core.errors import InputError, format_names
from shapeprobe.core.files import PathLike, existing
from shapeprobe.core.files.local_paths import redact_provenance
from shapeprobe.core.numerics import use_torch_defaults
from shapeprobe.data.store.activations import Activations
from shapeprobe.data.store.tensors import read_header, read_tensors, write_tensors
from shapeprobe.geometry import Geometry
from shapeprobe.geometry.serialization import deserialize_geometry, serialize_geometry
from shapeprobe.shapes import ALL, FittedShape, Shape
from shapeprobe.shapes.frame import Frame
from shapeprobe.solvers.calibration import apply_calibration, fit_calibration
from shapeprobe.solvers.norms import NormLimit
from shapeprobe.solvers.target import Target
from shapeprobe.solvers.thresholds import compute_conformal_rank, require_positive_index

VERSION = 2
FILE_NAME = "readers.safetensors"
_MAX_THRESHOLD_ROWS = 5000


@dataclass(frozen=True, eq=False)
class Reader(FittedShape):
    """A serializable fitted shape with its site, provenance and probability calibration.

    Get one from ``finding.reader`` or ``load_reader``. Its methods take activations of any leading shape.

    Attributes
    ----------
    site : str
        The name of the site that it was fitted on.
    source : mapping
        The model, pooling and precision of the activations that it was fitted on.
    shape, frame, params
        The ``Shape``, the map from activations to its coordinates, and its fitted parameters.
    form
        The concept: its ``name`` and ``classes``.
    typical, spread : Tensor
        Each class's median margin, and each coordinate's standard deviation.
    held_fixed : tuple of str
        The variables, correlated with the concept, that ``write``, ``erase`` and ``direction`` leave unchanged.
    calibration : Tensor
        The parameters that map logits to probabilities.
    negatives, positives : Tensor
        The sorted logits of the first class's validation rows, and the second's negated, which set thresholds. A reader
        of format 1 has no ``positives``.
    geometry : Geometry or None
        The layout of the concept's values, which has its own ``predict`` and ``write``.
    norm_limit
        The rescaling applied to high-norm rows before prediction, if the site had any.

    Examples
    --------
    >>> reader = sp.explain(acts, labels).find("layer", "inside").reader
    >>> bool((reader.predict(acts["layer"]).numpy() == labels["inside"]).mean() > 0.95)
    True
    """

    site: str
    source: Mapping[str, Any]
    calibration: Tensor
    negatives: Tensor
    positives: Tensor | None = None
    geometry: Geometry | None = None
    norm_limit: NormLimit | None = None

    @classmethod
    def calibrated(
        cls, fitted: FittedShape, site: str, source: Mapping[str, Any], x_val: Tensor, val: Target
    ) -> "Reader":
        """Build a reader from ``fitted``, calibrated on held-out rows.

        Parameters
        ----------
        fitted
            The shape.
        site, source
            The site name and the provenance of its activations.
        x_val, val
            The validation rows, and the concept's values on them.

        Returns
        -------
        Reader

        Examples
        --------
        >>> import dataclasses, torch
        >>> x, y = torch.tensor(acts["layer"]).float(), torch.tensor(labels["inside"]).long()
        >>> val = dataclasses.replace(reader.form, values=y, known=y >= 0)
        >>> sp.Reader.calibrated(reader, "copy", {}, x, val).site
        'copy'
        """
        logits = fitted.logits(x_val)
        negatives, positives = (
            logits[val.known & (val.values == k) & val.binary, 0][:_MAX_THRESHOLD_ROWS] for k in (0, 1)
        )
        field_values = {field.name: getattr(fitted, field.name) for field in fields(FittedShape)}
        return cls(
            **field_values,
            site=site,
            source=source,
            calibration=fit_calibration(logits, val),
            negatives=negatives.sort().values,
            positives=(-positives).sort().values,
        )

    def rows(self, x: Any) -> Tensor:
        """Return the activation rows of ``x`` at the reader's site.

        Parameters
        ----------
        x
            An array, whose provenance is not checked; or captured activations or their path, which must come from
            the same model and pooling.

        Returns
        -------
        Tensor

        Examples
        --------
        >>> reader.rows(acts).shape
        torch.Size([2000, 8])
        """
        if isinstance(x, str | Path | Mapping):
            x = self._load_site(Activations.open(x))
        return super().rows(x)

    def coordinates(self, x: Any) -> Tensor:
        """Project each row of ``x`` to the shape's coordinates.

        Parameters
        ----------
        x
            Rows of the reader's site, or captured activations that contain it.

        Returns
        -------
        Tensor
            ``[..., k]``.

        Examples
        --------
        >>> reader.coordinates(acts).shape
        torch.Size([2000, 1])
        """
        x = self.rows(x).to(self.frame.mean)
        return self.frame(self.norm_limit(x) if self.norm_limit else x)

    def _apply_move(self, x: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
        moved = super()._apply_move(x, move)
        return (x + (moved - x) / self.norm_limit.compute_factors(x.float())).to(x.dtype) if self.norm_limit else moved

    def _load_site(self, acts: Activations) -> Tensor:
        check_provenance(self.source, acts, "reader")
        site = acts.select([self.site])[0]
        # A site that float32 cannot represent was fitted at its stored precision, so load it at that precision.
        is_exact = self.frame.mean.dtype == torch.float64 and acts.stored([site]) == [site]
        return torch.as_tensor(acts.array(site)[:]) if is_exact else acts.tensor(site)

    def probabilities(self, x: Any) -> Tensor:
        """Return each class's probability, calibrated to the class frequencies of the validation rows.

        Parameters
        ----------
        x
            Rows of the reader's site, or captured activations that contain it.

        Returns
        -------
        Tensor
            ``[..., classes]``, in the order of ``form.classes``.

        Examples
        --------
        >>> reader.probabilities(np.zeros(8)).round().tolist()
        [0.0, 1.0]
        """
        if self.form.numeric:
            raise InputError(f"probabilities needs a categorical concept, but {self.form.name} is numeric")
        return apply_calibration(self.logits(x), self.calibration)

    def threshold(self, false_positive_rate: float, positive: str | int | None = None) -> float:
        """Return the logit above which to flag a row, set on validation rows by split conformal prediction.

        Parameters
        ----------
        false_positive_rate
            The fraction of new negative rows that may exceed the threshold.
        positive
            The class to flag. It may be omitted if the classes are 0 and 1, false and true, or no and yes.

        Returns
        -------
        float
            A logit toward the class ``positive``.

        Examples
        --------
        >>> reader.threshold(0.05) > reader.threshold(0.2)
        True
        """
        if not self.form.binary:
            raise InputError(f"threshold needs a binary concept, but {self.form.name} is not binary")
        if not 0 < false_positive_rate < 1:
            raise InputError(f"false_positive_rate must be between 0 and 1, got {false_positive_rate}")
        if (null_logits := self.negatives if self._resolve_positive_class(positive) else self.positives) is None:
            raise InputError(f"the saved reader has thresholds only for positive={self.form.classes[1]!r}; refit it")
        return float(null_logits[compute_conformal_rank(len(null_logits), false_positive_rate) - 1])

    def _resolve_positive_class(self, positive: str | int | None) -> int:
        if positive is not None:
            return int(self.form.encode_values(positive, torch.device("cpu")))
        return require_positive_index(self.form.classes)

    def score(
        self, x: Any, *, false_positive_rate: float | None = None, positive: str | int | None = None
    ) -> pd.DataFrame:
        """Return a table of predictions for ``x``.

        Parameters
        ----------
        x : array, mapping or path
            Rows of the reader's site, or captured activations that contain it.
        false_positive_rate : float, optional
            Add the column ``flagged``, which is true for at most this fraction of negative rows.
        positive : optional
            The class to flag; see ``threshold``.

        Returns
        -------
        DataFrame
            For each row, the ``prediction`` and each class's probability.

        Examples
        --------
        >>> reader.score(np.zeros((1, 8)), false_positive_rate=0.05)["flagged"].tolist()
        [True]
        """
        threshold = None if false_positive_rate is None else self.threshold(false_positive_rate, positive)
        logits, form = self.logits(x), self.form
        if form.numeric:
            return pd.DataFrame({"prediction": form.to_original_units(logits[:, 0]).cpu()})
        probabilities = apply_calibration(logits, self.calibration).cpu().numpy()
        table = pd.DataFrame({"prediction": np.array(form.classes)[probabilities.argmax(1)]})
        table[[f"p({name})" for name in form.classes]] = probabilities
        if threshold is None:
            return table
        positive_logits = logits[:, 0] if self._resolve_positive_class(positive) else -logits[:, 0]
        return table.assign(flagged=(positive_logits > threshold).cpu().numpy())

    def save(self, path: PathLike) -> None:
        """Write the reader to a file that ``load_reader`` opens.

        Parameters
        ----------
        path
            A ``.safetensors`` file.

        Examples
        --------
        >>> reader.save("inside.safetensors")
        """
        save_readers([self], Path(path))


def save_readers(readers: Sequence[Reader], path: Path) -> None:
    tensors: dict[str, Tensor] = {}
    entries: list[dict[str, object]] = []
    for index, reader in enumerate(readers):
        state = {name: getattr(reader, name) for name in ("typical", "spread", "calibration", "negatives", "positives")}
        state |= {f"frame.{k}": v for k, v in vars(reader.frame).items()} | {
            f"params.{k}": v for k, v in reader.params.items()
        }
        tensors |= {f"{index}/{name}": value for name, value in state.items() if value is not None}
        form = {
            name: getattr(reader.form, name)
            for name in ("name", "classes", "centre", "scale", "log_unit", "logit_bounds")
        }
        shape = {"class": type(reader.shape).__name__, "fields": asdict(reader.shape)}  # type: ignore[call-overload]
        entries.append(
            {"site": reader.site, "concept": form, "shape": shape, "source": redact_provenance(reader.source)}
        )
        if reader.held_fixed:
            entries[-1]["held_fixed"] = reader.held_fixed
        if reader.norm_limit:
            entries[-1]["norm_limit"] = asdict(reader.norm_limit)
        if reader.geometry:
            entries[-1]["geometry"], geometry_tensors = serialize_geometry(reader.geometry)
            tensors |= {f"{index}/geometry.{name}": value for name, value in geometry_tensors.items()}
    write_tensors(path, tensors, {"shapeprobe": json.dumps({"version": VERSION, "readers": entries})})


@use_torch_defaults()
def load_reader(
    path: PathLike, *, site: str | None = None, concept: str | None = None, shapes: Sequence[type[Shape]] = ()
) -> Reader:
    """Load a saved reader.

    Parameters
    ----------
    path
        A reader's file, or a results directory.
    site, concept
        Select the reader if the file contains several.
    shapes
        Custom shape classes that the reader may use.

    Returns
    -------
    Reader

    Examples
    --------
    >>> sp.explain(acts, labels)[0].reader.save("inside.safetensors")
    >>> sp.load_reader("inside.safetensors").site
    'layer'
    """
    path = existing(path)
    path = existing(path / FILE_NAME) if path.is_dir() else path
    tensors, header = read_tensors(path), read_header(path)
    if not header or "readers" not in header:
        raise InputError(f"{path} is not a shapeprobe reader file: its header has no 'readers' key")
    if header["version"] > VERSION:
        raise InputError(f"{path} has reader format {header['version']}; upgrade shapeprobe to read it")
    names = [(entry["site"], entry["concept"]["name"]) for entry in header["readers"]]
    matches = [i for i, name in enumerate(names) if site in (None, name[0]) and concept in (None, name[1])]
    if len(matches) != 1:
        options = format_names(f"{names[i][1]} at {names[i][0]}" for i in matches or range(len(names)))
        raise InputError(f"{len(matches)} readers in {path} match {site=}, {concept=}; choose from: {options}")
    entry, prefix = header["readers"][matches[0]], f"{matches[0]}/"
    state = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
    shape_classes = {shape_class.__name__: shape_class for shape_class in (*ALL, *shapes)}
    if entry["shape"]["class"] not in shape_classes:
        raise InputError(f"this reader's shape is {entry['shape']['class']}; pass that class in shapes=")
    settings = {
        name: tuple(value) if isinstance(value, list) else value for name, value in entry["shape"]["fields"].items()
    }
    form = Target(values=torch.zeros(0, dtype=torch.long), known=torch.zeros(0, dtype=torch.bool), **entry["concept"])
    bounds = form.logit_bounds
    geometry_tensors = {
        name.removeprefix("geometry."): state.pop(name) for name in list(state) if name.startswith("geometry.")
    }
    return Reader(
        geometry=deserialize_geometry(entry["geometry"], geometry_tensors) if "geometry" in entry else None,
        norm_limit=NormLimit(**entry["norm_limit"]) if "norm_limit" in entry else None,
        shape=shape_classes[entry["shape"]["class"]](**settings),
        frame=Frame(**{name[6:]: state.pop(name) for name in list(state) if name.startswith("frame.")}),
        params={name[7:]: state.pop(name) for name in list(state) if name.startswith("params.")},
        form=replace(form, classes=tuple(form.classes), logit_bounds=bounds and (bounds[0], bounds[1])),
        site=entry["site"],
        source=entry["source"],
        held_fixed=tuple(entry.get("held_fixed", ())),
        **state,
    )
