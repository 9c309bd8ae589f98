"""Common file formats and export artefacts yield the same labels as the reference table."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
from conftest import build_tiny_model, make_tokenizer

import shapeprobe as sp
from shapeprobe.analysis.sites.dataset import read_labels
from shapeprobe.analysis.sites.options import Options
from shapeprobe.data.concepts import parse_concept
from shapeprobe.data.examples import Examples
from shapeprobe.data.labels import choose_labels
from shapeprobe.data.readers.parsed_table import TableOptions

ROW_COUNT = 60
REFERENCE = pd.DataFrame(
    {
        "text": ["NA", "None", "#blessed", *[f'Café no. {i} was "fine", I think' for i in range(ROW_COUNT - 3)]],
        "good": np.arange(ROW_COUNT) % 2,
        "region": np.array(["NA", "None", "Été"])[np.arange(ROW_COUNT) % 3],
        "size": np.arange(ROW_COUNT) * 1.25,
    }
)
CSV = REFERENCE.to_csv(index=False)


def parse_labels(source, **options):
    examples = Examples.read(source, options=TableOptions(**options))
    labels = choose_labels(examples, text=examples.find_text_column(None, required=True))
    return labels.texts, {
        name.lower(): (c.values.tolist(), c.known.tolist(), c.classes) for name, c in labels.columns.items()
    }


def format_truth_csv(true, false):
    return REFERENCE.assign(good=[(true if i % 2 else false)[i % len(true)] for i in range(ROW_COUNT)]).to_csv(
        index=False
    )


def write_workbook(path):
    with pd.ExcelWriter(path) as writer:
        REFERENCE.to_excel(writer, index=False, startrow=2)
        writer.sheets["Sheet1"]["A1"] = "My ratings"


def write_workbook_with_notes(path):
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"About": ["Collected in May"]}).to_excel(writer, sheet_name="Notes", index=False)
        REFERENCE.to_excel(writer, sheet_name="Data", index=False, startcol=1)


def write_workbook_with_hidden_sheet(path):
    with pd.ExcelWriter(path) as writer:
        REFERENCE.assign(good=1 - REFERENCE["good"]).to_excel(writer, sheet_name="Old", index=False)
        REFERENCE.to_excel(writer, sheet_name="Data", index=False)
        writer.book.active = 1
        writer.sheets["Old"].sheet_state = "hidden"


FORMATS = {
    "plain.csv": CSV,
    "notes first.xlsx": write_workbook_with_notes,
    "tabs.tsv": REFERENCE.to_csv(index=False, sep="\t"),
    "european.csv": REFERENCE.to_csv(index=False, sep=";", decimal=","),
    "bom and crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "title.csv": "My ratings\n\n" + CSV,
    "padded title.csv": "My ratings,,,\n,,,\n" + CSV,
    "title with commas.csv": "Ratings, draft 2, May, June, and July\n" + CSV,
    "title as wide as the header.csv": "Ratings, draft 2, May, June\n" + CSV,
    "export details.csv": "Exported,today\nBy,Ann\n\n" + CSV,
    "totals.csv": CSV + "Total,30,,2212.5\n",
    "two files in one.csv": REFERENCE[:30].to_csv(index=False) + REFERENCE[30:].to_csv(index=False),
    "notes above.csv": "# Exported today\n# By hand\n" + CSV,
    "mixed line ends.csv": CSV.replace("\n", "\r\n", 5) + "   \n",
    "empty rows.csv": CSV.replace("\nNone", "\n\n,,,\nNone") + ",,,\n\n",
    "spaces.csv": REFERENCE.assign(region=" " + REFERENCE["region"] + " ")
    .rename(columns=" {} ".format)
    .to_csv(index=False),
    "UPPER [1].CSV": REFERENCE.rename(columns=str.upper).to_csv(index=False),
    "index.csv": REFERENCE.to_csv(),
    "truth.csv": format_truth_csv(["True", "true", "TRUE"], ["False", "false", "FALSE"]),
    "yes.csv": format_truth_csv(["yes", "Yes", "1"], ["no", "NO", "0"]),
    "floats.csv": format_truth_csv(["1", "1.0", "1"], ["0.0", "0", "0"]),
    "lines.jsonl": "\ufeff" + REFERENCE.to_json(orient="records", lines=True).replace("\n", "\r\n\r\n"),
    "records.json": REFERENCE.to_json(orient="records", indent=2),
    "columns.json": json.dumps(REFERENCE.to_dict("list")),
    "wrapped.json": json.dumps({"data": REFERENCE.to_dict("records")}),
    "sheet.xlsx": write_workbook,
    "table.parquet": REFERENCE.to_parquet,
    "index [1].parquet": REFERENCE.set_axis(np.arange(ROW_COUNT) ** 2).to_parquet,
    "hidden first.xlsx": write_workbook_with_hidden_sheet,
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_parses_as_reference_table(name, tmp_path):
    content = FORMATS[name]
    content(tmp_path / name) if callable(content) else (tmp_path / name).write_bytes(content.encode())
    assert parse_labels(tmp_path / name) == parse_labels(REFERENCE)


def test_reference_table_parses_literally():
    texts, columns = parse_labels(REFERENCE)
    assert (
        texts[:2] == ["NA", "None"] and columns["region"][2] == ("NA", "None", "Été") and columns["size"][0][1] == 1.25
    )


def test_workbook_escapes_and_merged_cells(tmp_path):
    with pd.ExcelWriter(tmp_path / "table.xlsx") as writer:
        table = pd.DataFrame({"text": ["a_x000D_\nb", "c_x005F_x000D_", 7], "topic": ["food", None, "sport"]})
        table.to_excel(writer, index=False)
        writer.sheets["Sheet1"].merge_cells("B2:B3")
    examples = Examples.read(tmp_path / "table.xlsx")
    assert examples.get_texts("text") == ["a\r\nb", "c_x000D_", "7"]
    assert examples.table["topic"].tolist() == ["food", "food", "sport"]


def test_arrow_structs_lack_the_keys_of_other_rows(tmp_path):
    datasets = pytest.importorskip("datasets")
    calls = [{"name": "read", "arguments": {"path": "a"}}, {"name": "add", "arguments": {"terms": [1, 2]}}]
    records = [
        {"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "", "tool_calls": [call]}]}
        for call in calls
    ]
    expected = sp.read_table(pd.DataFrame(records))["messages"].tolist()
    pd.DataFrame(records).to_parquet(tmp_path / "table.parquet")
    for source in (tmp_path / "table.parquet", datasets.Dataset.from_list(records)):
        assert sp.read_table(source)["messages"].tolist() == expected


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("t.parquet", "pyarrow.parquet", "parquet"), ("t.xlsx", "python_calamine", "excel")]
)
def test_corrupt_file_and_missing_extra_raise(name, module, extra, tmp_path, monkeypatch):
    (tmp_path / name).write_text(CSV)
    with pytest.raises(sp.InputError, match=f"cannot read .*{name}"):
        sp.read_table(tmp_path / name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(sp.InputError, match=rf"\[{extra}\]"):
        sp.read_table(tmp_path / name)


def test_hugging_face_dataset_and_mapping_parse_as_reference_table():
    datasets = pytest.importorskip("datasets")
    assert (
        parse_labels(datasets.Dataset.from_pandas(REFERENCE))
        == parse_labels(REFERENCE.to_dict("list"))
        == parse_labels(REFERENCE)
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.encode("latin-1"), r"not UTF-8 \(line 4\).*--encoding"),
        (CSV.encode("utf-16"), "not UTF-8"),
        (b"", "is empty"),
        (REFERENCE.to_csv(index=False, doublequote=False, escapechar="\\").encode(), "line 5 .* no backslash"),
        (
            REFERENCE.rename(columns={"text": "title"}).assign(body=REFERENCE["text"]).to_csv(index=False).encode(),
            "choose one with --text",
        ),
    ],
)
def test_ambiguous_or_malformed_file_raises(content, message, tmp_path):
    (tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(sp.InputError, match=message):
        parse_labels(tmp_path / "table.csv")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_when_named(encoding, tmp_path):
    (tmp_path / "table.csv").write_bytes(CSV.encode(encoding))
    assert parse_labels(tmp_path / "table.csv", encoding=encoding) == parse_labels(REFERENCE)
    with pytest.raises(sp.InputError, match="no encoding 'klingon'"):
        parse_labels(tmp_path / "table.csv", encoding="klingon")


def test_exceeding_size_limits_raises(tmp_path, monkeypatch):
    (tmp_path / "table.csv").write_text(CSV)
    monkeypatch.setattr("shapeprobe.data.readers.tables.MAX_FILE_BYTES", 100)
    with pytest.raises(sp.InputError, match="larger than the limit"):
        parse_labels(tmp_path / "table.csv")
    with pytest.raises(sp.InputError, match="the limit is 200"):
        choose_labels(Examples.read({"y": [f"c{i % 300}" for i in range(6000)]}))
    with pytest.raises(sp.InputError, match="1,025 entries, and the limit for a family is 1,024"):
        choose_labels(Examples.read({"board": np.zeros((20, 1025))}))


def test_label_list_uses_names_and_source_file_becomes_context(tmp_path):
    for name in ("plain", "negated"):
        rows = ({"text": f"{name} {i}", "labels": [i % 2, None if i == 0 else i // 2 % 2]} for i in range(30))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = [tmp_path / "plain.jsonl", tmp_path / "negated.jsonl"]
    labels = choose_labels(Examples.read(files, names=["a", "b"]), text="text")
    assert (
        labels.concepts == ["a", "b"]
        and labels.columns["file"].classes == ("negated", "plain")
        and labels.columns["b"].known.sum() == 58
    )
    with pytest.raises(sp.InputError, match="row 0 has 2 labels, but there are 3 names"):
        Examples.read(files, names=["a", "b", "c"])


def read_token_labels(table, column):
    acts = sp.capture(
        build_tiny_model("bert"), table[column], tokenizer=make_tokenizer(), pool="tokens", sites="block0"
    )
    labels = read_labels(Examples.read(table, by_token=True), Options(), column, acts)
    first = slice(0, len(labels) // len(table[column]))
    return {
        name: [c.classes[v] if k else None for v, k in zip(c.values[first], c.known[first], strict=True)]
        for name, c in labels.columns.items()
        if c.classes
    }, labels


def test_token_labels_as_arrays_words_and_spans():
    record = {
        "text": "a big cat sat",
        "all": [0, 0, 0, 1, 1],
        "words": list("DANV"),
        "spans": [{"start": 2, "end": 9, "label": "NP"}],
        "board": [[0, 1]] * 2 + [[1, 0]] * 3,
    }
    columns, labels = read_token_labels({name: [value] * 12 for name, value in record.items()}, "text")
    assert (
        columns["all"] == list("00011")
        and columns["words"] == [None, *"DANV"]
        and columns["spans"] == [None, "O", "NP", "NP", "O"]
    )
    assert columns["position mod 2"] == list("01010") and labels.families == {"board": ["board[0]", "board[1]"]}
    assert labels.texts[3] == "a big [cat]" and "position mod 2" not in labels.concepts
    with pytest.raises(sp.InputError, match="tags has 2 labels in row 0"):
        read_token_labels({"text": ["a big cat"] * 12, "tags": [[0, 1]] * 12}, "text")


def test_token_labels_by_chat_message():
    chat = [{"role": "user", "content": "a cat", "who": "Ann"}, {"role": "assistant", "content": "dog", "who": "Bo"}]
    columns, _ = read_token_labels({"messages": [chat] * 12, "mood": [["up", "down"]] * 12}, "messages")
    assert columns["who"] == [None, None, "Ann", "Ann", None, None, "Bo", None]
    assert [columns[name][6] for name in ("role", "turn", "mood")] == ["assistant", "1", "down"]


def test_family_that_flips_with_position_is_one_gated_finding():
    rng = np.random.default_rng(0)
    states, is_odd = rng.integers(3, size=(200, 12, 9)), np.arange(12) % 2
    x = np.concatenate([np.eye(3)[states].reshape(200, 12, 27), np.broadcast_to(is_odd[:, None], (200, 12, 1))], -1)
    x = x + 0.1 * rng.standard_normal(x.shape)
    colour = np.where(is_odd[:, None], -states % 3, states)
    for contexts, context in ((None, ["position mod 2"]), ([], [])):
        findings = sp.explain({"site": x}, {"board": colour}, contexts=contexts)
        assert [(f.concept, f.shape, f.context) for f in findings] == [("board", "gated", context)]
        assert findings[0].accuracy > 0.98 and len(findings[0].evidence["members"]) == 9
    assert findings[0].details["gate_matches"][0]["agreement"] > 0.99
    relabelled = findings.new_columns()["board[0] relabelled at site"].to_numpy()
    assert max((relabelled == (sign * states[..., 0].ravel()) % 3).mean() for sign in (1, -1)) > 0.99


def test_trailing_null_byte_in_class_name_is_preserved():
    column = pd.Series(["a\0", "b"] * 20)
    assert parse_concept("y", column, np.ones(40, bool)).classes == ("a\0", "b")
