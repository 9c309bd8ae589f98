"""Header detection: every line is parsed, reported in the notes, or raises an error."""

import numpy as np
import pandas as pd
import pytest

from shapeprobe.core.errors import InputError
from shapeprobe.data.examples import Examples
from shapeprobe.data.readers.parsed_table import TableOptions

ROWS = "".join(f"kettle {i} is hot,{i % 2},{i * 1.5}\n" for i in range(40))
HEADER = "text,label,size\n"


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, name="t.csv", rows=(), **options):
        (tmp_path / name).write_text(content)
        return Examples.read(tmp_path / name, rows=rows, options=TableOptions(**options))

    return read_content


def test_notes_report_omitted_line_numbers(read_content):
    examples = read_content("Kettles\n\n" + HEADER + ROWS + ",,\nTotal,20,1170\n")
    assert len(examples.table) == 40 and examples.notes == (
        "t.csv: left out line 1 (title); left out line 2 (blank); left out line 45 (totals); left out line 44 (blank).",
    )


@pytest.mark.parametrize(
    "last_line", ["Total,20,1170", "Grand total,,1170.0", "Total (n=40),20,1170", "Mean,0.5,29.25", "TOTAL,,"]
)
def test_totals_row_is_dropped(read_content, last_line):
    assert len(read_content(HEADER + ROWS + last_line).table) == 40


@pytest.mark.parametrize(
    "last_line", ["total,1,4.5", "average,0,3", "the last kettle,1,1170", ",20,1170", "Total disaster,1,"]
)
def test_data_row_resembling_total_is_retained(read_content, last_line):
    assert len(read_content(HEADER + ROWS + last_line).table) == 41


def test_subtotals_are_not_data(read_content):
    assert len(read_content(HEADER + (ROWS + "Subtotal,20,1170\n") * 2 + "Total,40,2340").table) == 80


def test_headerless_file_requires_column_names(read_content):
    content = "".join(f"tr\t{'COOL' if i % 2 else 'WARM'}\tkettle {i} is hot .\n" for i in range(60))
    with pytest.raises(InputError, match=r"no header.*3 columns with --columns"):
        read_content(content, "task.txt")
    table = read_content(content, "task.txt", columns="part,label,text").table
    assert len(table) == 60 and table.iloc[0].tolist() == ["tr", "WARM", "kettle 0 is hot ."]
    with pytest.raises(InputError, match="line 1 has 3 cells, but --columns names 2"):
        read_content(content, "task.txt", columns=["label", "text"])


def test_given_columns_replace_a_header(read_content):
    examples = read_content(HEADER + ROWS, columns="a,b,c")
    assert examples.table.shape == (40, 3) and "line 1 (the header" in examples.notes[0]


def test_single_column_text_file_is_not_split(read_content):
    texts = ['Well, "no".', "Yes\tand no"]
    assert read_content("\n".join(texts), "lines.txt", columns="text").table["text"].tolist() == texts


@pytest.mark.parametrize("columns", [[0, 1, 2], ["place", 2019, 2020], ["x", "y", "z"]])
def test_numbers_can_name_columns(read_content, columns):
    table = pd.DataFrame(np.random.default_rng(0).integers(3, size=(30, 3)), columns=columns)
    assert list(read_content(table.to_csv(index=False)).table) == list(map(str, columns))


def test_blank_rows_are_retained_to_match_activation_count(read_content):
    content = "label\n" + "1\n\n0\n" * 10
    assert len(read_content(content, rows={30}).table) == 30 and len(read_content(content, rows={20}).table) == 20


def test_unlabelled_sum_is_data(read_content):
    examples = read_content("text,count\na,1\nb,2\nc,3\nd,4\ne,10\n")
    assert examples.table["count"].tolist() == ["1", "2", "3", "4", "10"] and not examples.notes


def test_class_named_like_a_total_is_data(read_content):
    assert len(read_content("tone,size\nkind,1\nmean,2\nkind,6\nmean,3\nmean,\n").table) == 5


def test_total_that_is_not_the_sum_is_kept_and_noted(read_content):
    examples = read_content(HEADER + ROWS + "Total,7,999")
    assert len(examples.table) == 41 and "kept line 42, which is labelled as a total" in examples.notes[0]


@pytest.mark.parametrize(
    "content", [HEADER + ",,(cm)\n" + ROWS, HEADER + ",-,$\n" + ROWS, "Scores\nscore\n" + "1\n2\n" * 9]
)
def test_two_header_lines_raise(read_content, content):
    with pytest.raises(InputError, match="lines 1 and 2 both look like headers"):
        read_content(content)


@pytest.mark.parametrize("title", ["Kettles\n", "Kettles, May\n\n", "Kettles,\n,\n", "# Source: a, b, c\n# May\n"])
def test_title_above_a_table_of_words(read_content, title):
    rows = "".join(f"word{i},{'ab'[i % 2]}\n" for i in range(40))
    table = read_content(title + "text,topic\n" + rows).table
    assert list(table) == ["text", "topic"] and len(table) == 40


def test_header_with_an_unnamed_last_column_is_not_a_title(read_content):
    table = read_content("name,colour,\n" + "".join(f"a{i},b{i},c{i}\n" for i in range(40))).table
    assert list(table) == ["name", "colour", "column2"] and len(table) == 40


def test_title_above_a_single_column(read_content):
    assert read_content("My ratings\nlabel\n" + "1\n0\n" * 10).table["label"].tolist() == ["1", "0"] * 10
