"""Reorder label rows, by their texts, to match the order of the captured inputs."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shapeprobe.analysis.sites.options import Options
from shapeprobe.core.errors import InputError
from shapeprobe.data.examples import Examples
from shapeprobe.data.readers.cells import contains_words, is_blank, is_prose
from shapeprobe.data.store.activations import Activations
from shapeprobe.data.store.input_hashes import UNKNOWN_HASH, build_order_error, hash_inputs, match_rows
from shapeprobe.data.store.input_sketches import align_sketches, sketch_inputs


def match_capture_order(
    examples: Examples, options: Options, text: str | None, activations: Activations
) -> tuple[Examples, Options]:
    """Return ``examples`` and the per-row ``options``, reorder_rows by text to match ``activations``."""
    captured, table = activations.input_hashes, examples.table
    if captured is None or len(captured) != len(table):
        return examples, options
    # Exclude short labels: a "next day" column is a permutation of the captured days and would match falsely.
    columns = [name for name in table if name == text or (contains_words(table[name]) and is_prose(table[name]))]
    hashes = {
        name: hash_inputs(examples.get_texts(name) if is_blank(table[name]).any() else examples.get_cells(name))
        for name in columns
    }
    match_counts = {
        name: (np.isin(captured, column_hashes).sum(), (captured == column_hashes).sum(), name == text)
        for name, column_hashes in hashes.items()
    }
    column = max(match_counts, key=match_counts.__getitem__, default=None)
    if column is None or not any(match_counts[column]):
        _check_order_by_words(examples, columns, activations)
        return examples, options
    copies_agree = activations.provenance.get("at") is False and activations.provenance.get("over") != "spans"
    order = match_rows(captured, hashes[column], column, copies_agree=copies_agree)
    if order is None:
        known = captured != UNKNOWN_HASH
        if not (differing := known & (captured != hashes[column])).any():
            return examples, options
        is_confirmed = _check_order_by_words(examples, columns, activations)
        if not is_confirmed and activations.input_sketches is not None:
            raise InputError(
                f"the texts in {column} do not resemble the inputs that were captured in the same rows; use the table"
                f" that was captured, capture this one, or drop {column} to take the labels in the order given"
            )
        note = (
            f"{column} is not the captured text in {differing.sum() / known.sum():.0%} of rows, first in row"
            f" {int(differing.argmax())}; the labels are taken to be in the order of the activations, "
        ) + ("which their words confirm." if is_confirmed else "which could not be checked.")
        warnings.warn(note, stacklevel=2)
        return replace(examples, notes=(*examples.notes, note)), options

    def reorder_rows(values: Any) -> Any:
        by_row = values is not None and not isinstance(values, str) and len(values) == len(order)
        return np.asarray(values)[order] if by_row else values

    matched = replace(
        examples,
        table=table.iloc[order].reset_index(drop=True),
        test=reorder_rows(examples.test),
        directories=[examples.directories[row] for row in order],
        notes=(*examples.notes, f"The labels were matched to the captured inputs by {column}, as their order differs."),
    )
    return matched, replace(options, group=reorder_rows(options.group), split=reorder_rows(options.split))


def _check_order_by_words(examples: Examples, text_columns: Sequence[str], activations: Activations) -> bool:
    """Return whether a column's words confirm the row order. Raise ``InputError`` if they contradict it.

    Besides ``text_columns``, columns of mostly distinct names are checked, since they may have filled a template.
    """
    if activations.input_sketches is None:
        return False
    table = examples.table
    names = [
        name for name in table if contains_words(table[name]) and table[name].astype(str).nunique() > len(table) / 2
    ]
    alignments = {
        name: align_sketches(activations.input_sketches, sketch_inputs(examples.get_texts(name)))
        for name in dict.fromkeys([*text_columns, *names])
    }
    if any(not alignment.displaced and alignment.is_related for alignment in alignments.values()):
        return True
    for name, alignment in alignments.items():
        if alignment.displaced:
            raise build_order_error(*alignment.displaced, name)
    return False
