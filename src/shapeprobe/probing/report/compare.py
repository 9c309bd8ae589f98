"""Compare the findings of two audits."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from shapeprobe.core.errors import InputError, first_line, format_names
from shapeprobe.core.files import PathLike, existing
from shapeprobe.probing.report.findings import SCHEMA_VERSION, Findings


def compare(first: Findings | PathLike, second: Findings | PathLike) -> pd.DataFrame:
    """Compare the findings of two audits, such as those of a model and its fine-tune.

    Parameters
    ----------
    first, second : Findings or path
        Results, their directories, or their ``findings.json`` files.

    Returns
    -------
    DataFrame
        For each site and concept, both shapes and scores, their ``change``, ``shape_changed`` and
        ``intervals_apart``.

    Examples
    --------
    >>> findings = sp.explain(acts, labels)
    >>> sp.compare(findings, findings)["shape_changed"].tolist()
    [False]
    """
    keys = ["site", "concept"]
    frames = [
        pd.DataFrame(_load_records(source))[[*keys, "shape", "dims", "accuracy", "linear_accuracy", "interval"]]
        for source in (first, second)
    ]
    table = frames[0].merge(frames[1], on=keys, how="outer", suffixes=("_a", "_b"))
    in_both = table["shape_a"].notna() & table["shape_b"].notna()
    if not in_both.any():
        sites = " against ".join(format_names(frame["site"].unique()) for frame in frames)
        raise InputError(f"`first` and `second` have no site and concept in common; their sites are {sites}")
    order = pd.concat(frames)[keys].drop_duplicates()
    table["change"] = table["accuracy_b"] - table["accuracy_a"]
    table["shape_changed"] = in_both & ((table["shape_a"] != table["shape_b"]) | (table["dims_a"] != table["dims_b"]))
    pairs = zip(table.pop("interval_a"), table.pop("interval_b"), in_both, strict=True)
    table["intervals_apart"] = [bool(present and (a[1] < b[0] or b[1] < a[0])) for a, b, present in pairs]
    return order.merge(table, on=keys)


def _load_records(source: Findings | PathLike) -> Sequence[Mapping[str, Any]]:
    if isinstance(source, Findings):
        return source.records()
    path = existing(source)
    path = existing(path / "findings.json") if path.is_dir() else path
    try:
        document = json.loads(path.read_bytes())
        if document["schema"] > SCHEMA_VERSION:
            raise ValueError(
                f"schema {document['schema']} is newer than {SCHEMA_VERSION}; upgrade shapeprobe to read it"
            )
        if "shape" not in document["findings"][0]:
            raise ValueError("it is a scan, which names no shapes")
        return document["findings"]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} does not hold findings: {first_line(error)}") from error
