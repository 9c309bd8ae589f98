"""The label columns of a table: concepts, contexts, families, groups and test rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError, format_names, unknown
from shapeprobe.core.text import is_image_path
from shapeprobe.data.concepts import (
    ID_NAME,
    MAX_INTEGER_CLASSES,
    Concept,
    ConceptKind,
    UnusableColumnError,
    parse_concept,
)
from shapeprobe.data.examples import Examples
from shapeprobe.data.readers.cells import is_array, is_blank, is_prose
from shapeprobe.data.readers.pairs import PAIR_NAME
from shapeprobe.data.readers.quantities import DecimalMark, infer_decimal_mark
from shapeprobe.data.responses import find_bookkeeping_columns, find_prompt_groups
from shapeprobe.data.splits import MIN_ENTITY_COUNT, merge_groups

MAX_FAMILY_SIZE = 1024


@dataclass(frozen=True, eq=False)
class Labels:
    """The usable columns of a table. ``concepts`` are explained; every column may serve as a context."""

    columns: dict[str, Concept]
    concepts: list[str]
    skipped: dict[str, str]
    outputs: list[str]  # every label column in order, to match with a model's outputs
    groups: NDArray[np.int64] | None
    test: NDArray[np.bool_] | None
    texts: Sequence[str] | None
    families: dict[str, list[str]]  # columns that are explained together, as one finding
    by_token: bool = False
    #: The row numbers of each contrast pair, ``pairs × 2``, in the table's order. A pair is also within one group.
    pairs: NDArray[np.int64] | None = None
    #: Sentences that report omitted rows and how the table was parsed.
    notes: tuple[str, ...] = ()
    #: For each column with many repeated values, such as entity names, the integer id of each row's value.
    repeated: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)
    #: Each row's file path, if the inputs are images.
    images: Sequence[str] | None = None
    #: The index of each row's source file, ``[rows]``, where several were given. Rows of a test file have their own.
    source_files: NDArray[np.int64] | None = None
    #: The name of the column that was made from the file names. It has the same partition as ``source_files``.
    file_column: str | None = None
    #: Categorical columns that are not in ``columns`` because their classes are too many or too rare, with every class
    #: kept. They can be held fixed as confounds. Ids and free text are excluded.
    covariates: dict[str, Concept] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())).values)

    @staticmethod
    def require_concepts(concepts: list[str], skipped: dict[str, str]) -> None:
        if not concepts:
            reasons = format_names(f"{name} ({reason})" for name, reason in skipped.items())
            no_labels_message = (
                "the table has no labels; add a column of them, or repeat --data with a file for each class"
            )
            raise InputError(f"no column can be probed: {reasons if skipped else no_labels_message}")


def _expand_array_columns(
    table: pd.DataFrame, excluded: set[str]
) -> tuple[pd.DataFrame, dict[str, list[str]], dict[str, str]]:
    """Expand each column of equal-sized arrays into a family: ``board`` becomes ``board[0]``, ``board[1]``, …

    Columns in ``excluded`` are skipped. Returns the table, the families, and a reason for each oversized family.
    """
    blocks, families, too_large = [], {}, {}
    for name in table:
        if name in excluded or not is_array(table[name]):
            continue
        present = table[name].map(np.ndim).to_numpy() > 0
        try:
            values = np.stack(table[name][present].tolist())
        except ValueError:
            continue
        if values[0].size > MAX_FAMILY_SIZE:
            too_large[name] = (
                f"its arrays have {values[0].size:,} entries, and the limit for a family is {MAX_FAMILY_SIZE:,}"
            )
        elif values[0].size and not isinstance(values.flat[0], Mapping):
            families[name] = [f"{name}[{i}]" for i in range(values[0].size)]
            blocks.append(pd.DataFrame(values.reshape(len(values), -1), table.index[present], families[name]))
    return pd.concat([table.drop(columns=list(families)), *blocks], axis=1), families, too_large


def choose_labels(
    examples: Examples,
    *,
    concepts: Sequence[str] = (),
    group: str | Sequence[Any] | None = None,
    test: str | Sequence[bool] | None = None,
    text: str | None = None,
    kinds: Mapping[str, ConceptKind] | None = None,
    families: Mapping[str, str | Sequence[str]] | None = None,
    inputs: Sequence[str] = (),
    required: bool = True,
) -> Labels:
    """Parse the label columns of ``examples``. If ``required``, raise ``InputError`` when none is usable."""
    if group is None and examples.group_column in examples.table:
        group = examples.group_column
    roles = {examples.resolve_column(role) for role in (group, test, text, *inputs) if isinstance(role, str)}
    prompt, completion = examples.input_parts
    if completion is not None:
        if completion.casefold() in map(str.casefold, concepts):
            advice = f"; to probe it, read the prompt alone with --text {prompt}" if prompt else ""
            raise InputError(f"the concept {completion} is part of each input{advice}")
        roles.add(completion)
    pair_ids = {name: ids for name in examples.table if (ids := _find_pair_ids(examples, name)) is not None}
    roles |= pair_ids.keys() | find_bookkeeping_columns(examples.table)
    table, arrays, too_large = _expand_array_columns(examples.table, roles)
    expanded = replace(examples, table=table)
    grouped = arrays | {name: expanded.match_columns(patterns) for name, patterns in (families or {}).items()}
    selected = list(dict.fromkeys(c for name in concepts for c in grouped.get(name) or expanded.match_columns([name])))
    column_kinds = {
        c: kind for name, kind in (kinds or {}).items() for c in grouped.get(name) or expanded.match_columns([name])
    }
    if invalid_kinds := set(column_kinds.values()) - {"categorical", "numeric"}:
        raise unknown("kind", invalid_kinds.pop(), ["categorical", "numeric"])
    held_out = examples.test if test is None else _parse_test_mask(examples, test)
    fitting = np.ones(len(table), bool) if held_out is None else ~held_out
    if selected or examples.named:
        # An indicator's name quotes a value of its column, so results mention it only as a concept.
        roles |= {name for names in examples.indicators.values() for name in names} - set(examples.named)
    candidates = [name for name in table if name not in roles or name in selected]
    named = [column for name in examples.named for column in arrays.get(name, [name])]
    outputs = named or [name for name in candidates if name not in examples.added]
    requested_names = {name.strip().casefold() for name in (*concepts, *examples.named)}
    columns, skipped, decimal = {}, {}, _infer_table_decimal_mark(table[candidates])
    covariates = {}
    members = {member for family in grouped.values() for member in family}
    for name in candidates:
        try:
            columns[name] = parse_concept(
                name,
                table[name],
                fitting,
                column_kinds.get(name),
                is_requested=name.casefold() in requested_names,
                decimal=decimal,
                is_family_member=name in members,
            )
        except UnusableColumnError as reason:
            if reason.covariate is not None and not ID_NAME.search(name) and not is_prose(table[name]):
                covariates[name] = reason.covariate
            if name in (selected or outputs):
                skipped[name] = too_large.get(name, str(reason))
    usable = [name for name in selected or outputs if name in columns]
    if (
        not usable
        and not selected
        and not named
        and examples.file_column is not None
        and examples.file_column in columns
    ):
        # With no other label, each file is a class.
        usable = outputs = [examples.file_column]
    if required:
        Labels.require_concepts(usable, skipped)
    group_keys = [] if group is None else [_encode_groups(examples, group)]
    group_keys += [*pair_ids.values(), *([] if examples.sequences is None else [examples.sequences])]
    prompt_groups = find_prompt_groups(examples.table)
    group_keys += [] if prompt_groups is None else [prompt_groups]
    groups = merge_groups(group_keys) if len(group_keys) > 1 else next(iter(group_keys), None)
    by_token = examples.sequences is not None
    texts = examples.token_texts if by_token else examples.get_texts(text) if text else None
    pairs = _list_pair_rows(next(iter(pair_ids.values()))) if pair_ids and not by_token else None
    notes = (
        *examples.notes,
        *(f"Rows that share a {name} stay on one side of every split." for name in pair_ids),
        *([] if prompt_groups is None else ["Responses to one prompt stay on one side of every split."]),
        *(note for name in usable for note in columns[name].notes),
    )
    repeated = {
        name: ids for name in candidates if name not in members and (ids := _find_entity_ids(table[name])) is not None
    }
    images = examples.get_inputs(text) if text and texts and all(map(is_image_path, texts)) else None
    file_column = examples.file_column if examples.file_column in table else None
    return Labels(
        columns=columns,
        concepts=usable,
        skipped=skipped,
        outputs=outputs,
        groups=groups,
        test=held_out,
        texts=texts,
        families=grouped,
        by_token=by_token,
        pairs=pairs,
        notes=notes,
        repeated=repeated,
        images=images,
        source_files=None if file_column is None else pd.factorize(table[file_column], use_na_sentinel=False)[0],
        file_column=file_column,
        covariates={name: covariate for name, covariate in covariates.items() if name not in members},
    )


def _find_entity_ids(cells: pd.Series) -> NDArray[np.int64] | None:
    try:
        codes, values = pd.factorize(cells)
    except TypeError:  # unhashable cells, such as lists, are not entity names
        return None
    if not MIN_ENTITY_COUNT <= len(values) <= 0.8 * len(cells):
        return None
    return np.where(codes < 0, len(values) + np.arange(len(cells)), codes)


def _infer_table_decimal_mark(table: pd.DataFrame) -> DecimalMark | None:
    """Infer the decimal mark of ``table``, as the default for columns where it is ambiguous."""
    cells = table.select_dtypes(exclude="number").head(100).to_numpy().ravel()
    return infer_decimal_mark(cell.strip() for cell in cells if isinstance(cell, str))


def _find_pair_ids(examples: Examples, name: str) -> NDArray[np.int64] | None:
    """Return each row's pair id, if column ``name`` has them. A few large groups, like language pairs, are classes."""
    if not PAIR_NAME.fullmatch(name):
        return None
    ids = _encode_groups(examples, name)
    sizes = np.unique(ids, return_counts=True)[1]
    return ids if sizes.max() == 2 or (sizes.max() > 2 and len(sizes) > MAX_INTEGER_CLASSES) else None


def _list_pair_rows(ids: NDArray[np.int64]) -> NDArray[np.int64] | None:
    rows = np.flatnonzero(np.bincount(ids)[ids] == 2)
    return rows[np.argsort(ids[rows], kind="stable")].reshape(-1, 2) if len(rows) else None


def _resolve_values(examples: Examples, source: str | Sequence[Any], role: str) -> pd.Series:
    cells = (
        examples.table[examples.resolve_column(source)] if isinstance(source, str) else pd.Series(np.asarray(source))
    )
    if len(cells) != len(examples.table):
        raise InputError(f"there are {len(cells):,} {role} values for {len(examples.table):,} rows")
    return cells


def _encode_groups(examples: Examples, group: str | Sequence[Any]) -> NDArray[np.int64]:
    """Return each row's integer group id. A row whose ``group`` value is blank gets a unique id."""
    cells = _resolve_values(examples, group, "group")
    codes = pd.factorize(cells.astype(str).str.strip().str.casefold())[0]
    return np.where(is_blank(cells), len(cells) + np.arange(len(cells)), codes)


def _parse_test_mask(examples: Examples, test: str | Sequence[bool]) -> NDArray[np.bool_]:
    words = _resolve_values(examples, test, "test").astype(str).str.strip().str.casefold()
    held_out = words.isin(["test", "true", "1", "1.0"]).to_numpy()
    if held_out.all() or not held_out.any():
        raise InputError(f"some rows, but not all, must be marked test; the values are {format_names(words.unique())}")
    return held_out
