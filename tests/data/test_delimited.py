"""Every cell of a CSV or TSV file round-trips, or the error names its line."""

import csv

import numpy as np
import pandas as pd
import pytest

from shapeprobe.core.errors import InputError
from shapeprobe.data.readers.parsed_table import TableOptions
from shapeprobe.data.readers.tables import read_source

PIECES = ["owl", "Été", "'s", "kids'", "'", '"', '""', ",", ", ", ";", "\t", "|", "\n", "\r\n", "\n\n", " ", "\\", "#"]
PIECES += ["NA", "1,5", "7", "total", '\\"', "\u2028", "猫"]


def parse_content(path, content):
    path.write_bytes(content.encode())
    return read_source(path, TableOptions()).table


def make_random_table(rng):
    rows, special_fraction = rng.integers(3, 60), rng.choice([0.02, 0.3, 1])

    def generate_texts():
        fragments = rng.choice(PIECES, rng.integers(1, len(PIECES)), replace=False)
        return [
            "".join(rng.permutation([f"w{row}", *rng.choice(fragments, rng.integers(7))]))
            if rng.random() < special_fraction
            else f"plain text {row}"
            for row in range(rows)
        ]

    columns = {
        "comment": generate_texts(),
        "reply": generate_texts(),
        "good": rng.choice(["0", "1"], rows),
        "kind": rng.choice(["red", "a,b", "it's", ""], rows),
        "size": [f"{value:.2f}" for value in rng.normal(size=rows)],
    }
    return pd.DataFrame(columns)[
        rng.permutation(["comment", *rng.permutation(list(columns)[1:])[: rng.integers(1, 5)]])
    ]


@pytest.mark.parametrize("seed", range(4))
def test_random_tables_round_trip(seed, tmp_path):
    rng = np.random.default_rng(seed)
    for _ in range(75):
        table = make_random_table(rng)
        name, separator = [("t.csv", ","), ("t.tsv", "\t"), ("t.csv", ";"), ("t.txt", "\t")][rng.integers(4)]
        quoting = [csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL][rng.integers(3)]
        if rng.random() < 0.5:
            table.to_csv(tmp_path / name, sep=separator, quoting=quoting, index=False)
        else:
            with (tmp_path / name).open("w", newline="", encoding="utf-8") as file:
                csv.writer(file, delimiter=separator, quoting=quoting).writerows([table.columns, *table.to_numpy()])
        parsed = read_source(tmp_path / name, TableOptions())
        assert parsed.table.fillna("").to_dict("list") == table.to_dict("list") and not parsed.notes


def test_apostrophe_is_not_a_quote_character(tmp_path):
    texts = [f"kettle {i} is hot" for i in range(200)]
    texts[20], texts[75] = "'s a fine day", "it is the kids'"
    table = pd.DataFrame({"text": texts, "label": np.arange(200) % 2})
    assert parse_content(tmp_path / "t.csv", table.to_csv(index=False))["text"].tolist() == texts


@pytest.mark.parametrize(
    "overrides",
    [
        {10: '" it opens', 40: 'it closes "'},
        {10: '" it opens', 11: 'it closes "'},
        {10: '"It opens," she said'},
        {10: '"wholly quoted"', 40: 'a 5" nail'},
        {row: f"one, two, and {row}" for row in range(100)},
    ],
)
@pytest.mark.parametrize("line", ["{label}\t{text}\n", "{text}\t{label}\n"])
def test_unquoted_tsv_retains_every_row(overrides, line, tmp_path):
    texts = [overrides.get(row, f"kettle {row} is hot .") for row in range(100)]
    rows = "".join(line.format(label=row % 2, text=text) for row, text in enumerate(texts))
    assert parse_content(tmp_path / "t.tsv", line.format(label="label", text="text") + rows)["text"].tolist() == texts


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({row: f"one, and {row}" for row in range(49, 100)}, "line 51 has 3 cells, but the header on line 1 has 2"),
        ({row: f"one, and {row}" for row in range(1, 100)}, "line 3 has 3 cells"),
        ({row: f"one, and {row}" for row in range(100)}, "line 2 has 3 cells"),
        ({10: '" it opens', 40: 'it closes "'}, "a quote on line 12 is not closed until line 42"),
        ({10: '" it opens'}, "line 12 has a cell that opens with a quote"),
    ],
)
def test_malformed_csv_error_names_line(overrides, message, tmp_path):
    rows = "".join(f"{overrides.get(row, f'kettle {row} is hot')},{row % 2}\n" for row in range(100))
    with pytest.raises(InputError, match=message):
        parse_content(tmp_path / "t.csv", "text,label\n" + rows)


def test_cell_above_csv_field_limit_is_parsed(tmp_path):
    previous_limit, long_text = csv.field_size_limit(), "so, " * 625_000
    table = parse_content(
        tmp_path / "t.csv", pd.DataFrame({"text": ["a", long_text], "label": [0, 1]}).to_csv(index=False)
    )
    assert table["text"][1] == long_text and csv.field_size_limit() == previous_limit


def test_space_after_separator_is_skipped_beside_quoted_cells(tmp_path):
    table = parse_content(tmp_path / "t.csv", 'id, text, label\n1, an owl, 0\n2,"a hen, a cup", 1\n3, "an egg", 0\n')
    assert table["text"].tolist() == ["an owl", "a hen, a cup", "an egg"]
