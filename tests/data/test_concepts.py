"""Type inference and parsing of label columns."""

import numpy as np
import pandas as pd
import pytest

from shapeprobe.core.errors import InputError
from shapeprobe.data.concepts import UnusableColumnError, parse_concept
from shapeprobe.data.examples import Examples
from shapeprobe.data.labels import choose_labels
from shapeprobe.data.splits import make_split
from shapeprobe.solvers.thresholds import find_class_index

VALUES = np.random.default_rng(0).normal(0, 3000, 60).round(2)
COUNTS = np.arange(60) * 137 + 500
DAYS = pd.date_range("1999-12-20", periods=60, freq="9D")


def parse_cells(cells, name="y", **settings):
    return parse_concept(name, pd.Series(cells), np.ones(len(cells), bool), **settings)


def swap_decimal_mark(word):
    return word.translate(str.maketrans(",.", ".,"))


@pytest.mark.parametrize(
    ("values", "format_value"),
    [
        (VALUES, "{:,.2f}".format),
        (VALUES, lambda value: swap_decimal_mark(f"{value:,.2f}")),
        (VALUES, lambda value: swap_decimal_mark(f"{value:,.2f}").replace(".", "\u202f")),
        (VALUES, lambda value: f"{value}".replace("-", "−")),
        (VALUES, lambda value: f"${value:,.2f}" if value > 0 else f"(${-value:,.2f})"),
        (COUNTS, "{:,}".format),
        (COUNTS + 1000, "{:,}".format),
        (COUNTS * 1000, "{:,}".format),
        (COUNTS, lambda value: swap_decimal_mark(f"{value:,}")),
        (COUNTS / 1000 + 1, "{:.3f}".format),
        (COUNTS / 1000, lambda value: swap_decimal_mark(f"{value:.3f}")),
    ],
)
def test_locale_number_formats_are_parsed(values, format_value):
    concept = parse_cells([format_value(value) for value in values])
    assert concept.known.all() and np.allclose(concept.values, values)


def test_ambiguous_comma_uses_table_decimal_mark_or_adds_note():
    sizes = [f"{i + 1},250" for i in range(60)]
    single_column = choose_labels(Examples.read({"size": sizes}))
    assert single_column.columns["size"].values[0] == 1250 and single_column.notes == (
        "In size, ',' before three digits is read as a thousands separator.",
    )
    two_columns = choose_labels(Examples.read({"size": sizes, "weight": [f"{i},5" for i in range(60)]}))
    assert two_columns.columns["size"].values[0] == 1.25


@pytest.mark.parametrize("name", ["year", "position", "count"])
def test_distinct_integers_are_numeric(name):
    assert parse_cells(range(1900, 1960), name).values.tolist() == list(range(1900, 1960))


@pytest.mark.parametrize("name", ["id", "template_id", "sentID", "Unnamed: 0", "item"])
def test_id_column_is_skipped_unless_requested(name):
    table = Examples.read({name: range(60), "y": [0, 1] * 30})
    assert choose_labels(table).skipped == {name: "it is an id"}
    assert choose_labels(table, concepts=[name]).columns[name].values[-1] == 59


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%d %b %Y",
        "%B %d, %Y",
        "%d.%m.%y",
        "%m/%d/%y",
        "%d-%b-%y",
        "%d.%m.%Y %H:%M",
    ],
)
def test_dates_parse_as_fractional_years(date_format):
    years = parse_cells(DAYS.strftime(date_format)).values
    assert years[0] == pytest.approx(1999 + 353 / 365) and np.array_equal(years, parse_cells(DAYS).values)


def test_ambiguous_day_month_order_raises():
    with pytest.raises(UnusableColumnError, match="order of day, month and year is ambiguous"):
        parse_cells([f"03/04/{year}" for year in range(1950, 2010)])


@pytest.mark.parametrize(
    ("common", "rare_cells", "classes"),
    [
        (["north", "south"], ["west"] * 3, ("north", "south")),
        (["north", "south"], ["nroth"], ("north", "south")),
        (["0", "1", "1.0", "yes"], ["l"], ("0", "1")),
        ([0, 2], [1, 1], ("0", "2")),
    ],
)
def test_rare_class_is_excluded_and_counted(common, rare_cells, classes):
    concept = parse_cells(rare_cells + common * 30)
    assert concept.classes == classes and concept.rare == {str(rare_cells[0]): len(rare_cells)}
    assert concept.known.tolist() == [False] * len(rare_cells) + [True] * 30 * len(common)
    assert concept.values[len(rare_cells) :][:2].tolist() == [0, 1]


def test_mostly_rare_column_is_unusable_unless_requested():
    cells = ["a", "b"] * 20 + [f"c{i % 10}" for i in range(40)]
    with pytest.raises(UnusableColumnError, match="50% of its rows"):
        parse_cells(cells)
    assert parse_cells(cells, is_requested=True).classes == ("a", "b")
    with pytest.raises(UnusableColumnError, match="second largest class has 3 training rows"):
        parse_cells(["a"] * 50 + ["b"] * 3, is_requested=True)


def test_column_with_rare_classes_does_not_change_split():
    label, tail = parse_cells([0, 1] * 50), parse_cells(["a"] * 87 + ["b"] * 10 + ["c"] * 3)
    first, second = (make_split(np.arange(100), concepts, None, 0).folds[0] for concepts in ([label], [label, tail]))
    assert np.array_equal(first.test, second.test)


def test_covariates_keep_rare_classes_and_exclude_ids_and_free_text():
    table = {
        "label": [0, 1] * 50,
        "author": [f"author{index % 25:02}" for index in range(100)],
        "user_id": [f"user{index % 25}" for index in range(100)],
        "comment": [f"a remark on item {index % 40}" for index in range(100)],
    }
    labels = choose_labels(Examples.read(table))
    assert list(labels.columns) == ["label"] and list(labels.covariates) == ["author"]
    assert labels.covariates["author"].values.tolist() == [index % 25 for index in range(100)]


@pytest.mark.parametrize(("column", "file_column"), [("label", "file"), ("file", "source file")])
def test_source_files_index_each_rows_table(column, file_column):
    table = {column: [0, 1] * 15}
    labels = choose_labels(Examples.read([table, table], test=table))
    assert labels.source_files.tolist() == [0] * 30 + [1] * 30 + [2] * 30 and labels.file_column == file_column
    assert choose_labels(Examples.read(table, test=table)).source_files is None


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"25.03.{year}" for year in range(40, 100)], "century is ambiguous"),
        ([f"{day:02}-03-{day % 9 + 10}" for day in range(1, 29)], "order of day, month and year is ambiguous"),
        ([f"{day} Okt 2020" for day in range(1, 29)], "no single known format"),
    ],
)
def test_ambiguous_dates_name_the_cause(cells, message):
    with pytest.raises(UnusableColumnError, match=message):
        parse_cells(cells)


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ([0, 1] * 30, -100),
        ([0, 1] * 30, -1),
        ([1, 2, 3] * 20, -1),
        ([-1, 1] * 30, -100),
        (list(range(150)), -100),
        (["yes", "no"] * 30, "-100"),
        (["north", "south"] * 30, -100),
        (np.linspace(0, 1, 60).tolist(), -1),
        (np.linspace(15, 40, 60).tolist(), -999),
        (VALUES.tolist(), -999),
        (list(range(18, 90)), 9999),
    ],
)
def test_missing_code_equals_an_empty_cell(values, code):
    actual, expected = parse_cells(values + [code] * 15), parse_cells(values + [None] * 15)
    assert actual.classes == expected.classes and not actual.rare
    assert np.array_equal(actual.values, expected.values) and np.array_equal(actual.known, expected.known)
    assert f"{code} marks a missing label (15 rows)" in actual.notes[-1]


@pytest.mark.parametrize(
    "levels",
    [[-1, 1], [-1, 0], [-2, -1, 0, 1, 2], [-100, 100], [-100, 0, 100], [499, 599, 999], range(-100, 101), range(1000)],
)
def test_code_within_the_distribution_is_a_value(levels):
    concept = parse_cells(list(levels) * 10)
    assert concept.known.all() and not concept.notes


def test_minus_one_is_a_class_with_a_kind_or_in_a_family():
    cells = [-1, 0, 1, -100] * 15
    assert parse_cells(cells).classes == ("0", "1") and parse_cells(cells, kind="categorical").classes == (
        "-1",
        "0",
        "1",
    )
    labels = choose_labels(Examples.read({"board": np.stack([cells, cells], 1)}))
    assert labels.columns["board[0]"].classes == ("-1", "0", "1")


@pytest.mark.parametrize(
    "expected",
    [
        [["yes", "TRUE", "1"], ["No", "false"], ["unsure"]],
        [["yes", "Y", "y"], ["no", "N"]],
        [["Y", "y"], ["N", "n"]],
        [["yes"], ["no"], ["0"], ["1"], ["2"]],
        [["P"], ["p"], ["N"], ["n"]],
        [["K"], ["k"], ["Empty", "empty"]],
        [["BB"], ["Bb"], ["bb"]],
        [["ok", "OK"], ["Bad", "bad"]],
    ],
)
def test_spellings_merge_only_where_unambiguous(expected):
    spellings = [spelling for group in expected for spelling in group]
    concept = parse_cells(spellings * 10)
    actual = [
        [spellings[i] for i in range(len(spellings)) if concept.values[i] == k] for k in range(len(concept.classes))
    ]
    assert sorted(actual) == sorted(expected) and concept.known.all()


def test_find_class_index_prefers_the_exact_spelling():
    assert find_class_index(("No", "TRUE", "unsure"), "yes", "y") == 1
    assert [find_class_index(("N", "n", "P", "p"), name, "y") for name in "Pp"] == [2, 3]
    with pytest.raises(InputError, match="there is no y class 'bB'"):
        find_class_index(("BB", "Bb"), "bB", "y")


def test_skip_reasons_and_notes_quote_no_cell():
    table = {
        "label": ["secret", "SECRET", "other"] * 20,
        "constant": ["secret"] * 60,
        "rare": ["other"] * 57 + ["secret"] * 3,
        "number": [*range(48), *["secret"] * 12],
    }
    labels = choose_labels(Examples.read(table))
    assert list(labels.skipped) == ["constant", "rare", "number"] and "row 48" in labels.skipped["number"]
    assert labels.notes and "secret" not in str([labels.skipped, labels.notes]).casefold()


INDICATORS = np.random.default_rng(0).integers(2, size=(60, 3))
EMOTIONS = ["anger", "fear", "joy"]
EMOTION_LISTS = [[name for name, flag in zip(EMOTIONS, row, strict=True) if flag] for row in INDICATORS]


@pytest.mark.parametrize(
    ("table", "names", "concepts"),
    [
        ({"labels": EMOTION_LISTS}, None, EMOTIONS),
        ({"labels": list(map(repr, EMOTION_LISTS))}, None, EMOTIONS),
        ({"labels": [np.flatnonzero(row) for row in INDICATORS]}, EMOTIONS, EMOTIONS),
        ({"tags": EMOTION_LISTS}, None, [f"tags={name}" for name in EMOTIONS]),
    ],
)
def test_class_lists_give_one_concept_for_each_name(table, names, concepts):
    examples = Examples.read(table | {"id": range(60)}, names=names)
    for labels in (choose_labels(examples), choose_labels(examples, concepts=list(table))):
        assert labels.concepts == concepts
        assert np.array_equal(np.stack([labels.columns[name].values for name in concepts], 1), INDICATORS)


def test_null_class_list_is_missing_and_an_empty_one_is_negative():
    labels = choose_labels(Examples.read({"labels": [None, [], *EMOTION_LISTS], "id": range(62)}))
    assert labels.columns["joy"].known[:2].tolist() == [False, True] and labels.columns["joy"].values[1] == 0


def test_lists_by_position_or_by_token_are_not_class_lists():
    labels = choose_labels(Examples.read({"labels": [["red", "round"], ["blue", "square"]] * 30}))
    assert labels.concepts == ["labels_0", "labels_1"]
    with pytest.raises(InputError, match="needs --pool tokens"):
        Examples.read({"labels": [["O", "O", "LOC"], ["O", "O"]] * 30})


def test_serial_dates_are_noted():
    assert "serial dates" in parse_cells(range(43800, 43860), "start_date").notes[0]
    assert not parse_cells(range(43800, 43860), "salary").notes


def test_unnamed_list_columns_do_not_put_their_values_in_column_names():
    recipients = [[f"{name}@example.com" for name in names] for names in EMOTION_LISTS]
    examples = Examples.read({"good": [0, 1] * 30, "tags": EMOTION_LISTS, "recipients": recipients})
    assert list(choose_labels(examples).skipped) == ["recipients"]
    assert list(choose_labels(examples, concepts=["good"]).columns) == ["good"]
