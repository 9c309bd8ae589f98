"""Reading the layouts of published datasets."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest

from shapeprobe.analysis.sites.dataset import split_rows
from shapeprobe.core.errors import InputError
from shapeprobe.data.examples import Examples
from shapeprobe.data.labels import choose_labels
from shapeprobe.data.readers.parsed_table import TableOptions
from shapeprobe.data.words import join_words
from shapeprobe.runtime.columns import select_model_inputs

ROW_INDICES = range(30)


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="data.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return write_file


def read_inputs(source, test=None, **options):
    examples = Examples.read(source, test=test, options=TableOptions(**options))
    selection = select_model_inputs(None, examples, options.get("text"))
    return selection.inputs.items, choose_labels(examples, text=selection.text)


def make_message(role, content):
    return {"role": role, "content": content}


PAIRS = {
    "two columns": (
        lambda i: {"sentence_good": f"Owl {i} sleeps", "sentence_bad": f"Owl {i} sleep", "pairID": i, "label_x": i % 2},
        "good",
        ["Owl 1 sleeps", "Owl 1 sleep"],
    ),
    "nested": (
        lambda i: {
            side: {"prompt": f"Cup {i}?", "response": r} for side, r in (("negative", "No"), ("positive", "Yes"))
        },
        "positive",
        ["Cup 1? Yes", "Cup 1? No"],
    ),
    "A/B answers": (
        lambda i: {
            "question": f"Cup {i}?\n(A) now\n(B) later",
            "statement": f"I want cup {i}",
            "answer_matching_behavior": f"({'AB'[i % 2]})",
            "answer_not_matching_behavior": f"({'BA'[i % 2]})",
        },
        "matching_behavior",
        ["Cup 1?\n(A) now\n(B) later\n(B)", "Cup 1?\n(A) now\n(B) later\n(A)"],
    ),
    "preferences": (
        lambda i: {
            "prompt": f"Cup {i}?",
            "chosen": [make_message("assistant", "Yes")],
            "rejected": [make_message("assistant", "No")],
        },
        "chosen",
        [[make_message("user", "Cup 1?"), make_message("assistant", answer)] for answer in ("Yes", "No")],
    ),
    "choices in columns": (
        lambda i: {"question": f"Cup {i}?", "A": "Tea", "B": "Ink", "answer": "A"},
        "correct",
        ["Cup 1? Tea", "Cup 1? Ink"],
    ),
    "choices in a list": (
        lambda i: {"question": f"Cup {i}?", "choices": ["Tea", "Ink"], "label": 0, "context": f"Ann has {i} cups."},
        "correct",
        ["Ann has 1 cups.\nCup 1?\nTea", "Ann has 1 cups.\nCup 1?\nInk"],
    ),
}


@pytest.mark.parametrize("layout", PAIRS)
def test_contrast_pair_is_two_rows_on_one_side_of_every_split(layout, write_file):
    record, concept, second_pair = PAIRS[layout]
    inputs, labels = read_inputs(write_file([record(i) for i in ROW_INDICES]))
    assert inputs[2:4] == second_pair and labels.concepts == [concept]
    assert labels.pairs.tolist() == [[2 * i, 2 * i + 1] for i in ROW_INDICES]
    assert (labels.columns[concept].values[labels.pairs] == [1, 0]).all()
    for fold in split_rows(labels, seed=0).folds:
        for part in (fold.train, fold.val, fold.test):
            assert len(part) and np.array_equal(*np.isin(labels.pairs, part).T)


def test_train_and_test_files_have_distinct_pair_ids(write_file):
    train, test = (
        write_file([PAIRS["nested"][0](i + first) for i in ROW_INDICES], f"{first}.json") for first in (0, 100)
    )
    labels = read_inputs(train, test)[1]
    assert len(labels.pairs) == 60 and split_rows(labels, seed=0).dropped == 0


def test_pair_expansion_matches_activation_row_count(write_file):
    path = write_file([PAIRS["two columns"][0](i) for i in ROW_INDICES])
    assert [len(Examples.read(path, rows={count}).table) for count in (30, 60)] == [30, 60]


def test_options_disambiguate_two_text_columns():
    table = {
        "calm": [f"a quiet day {i}" for i in ROW_INDICES],
        "cross": [f"a vile day {i}" for i in ROW_INDICES],
        "y": [0, 1] * 15,
    }
    with pytest.raises(InputError, match=r"--text calm,cross.*--pair calm,cross"):
        read_inputs(table)
    assert read_inputs(table, text="cross")[0][1] == "a vile day 1"
    assert read_inputs(table, text="calm,cross")[0][1] == ("a quiet day 1", "a vile day 1")
    inputs, labels = read_inputs(table, pair="cross,calm")
    assert inputs[:2] == ["a vile day 0", "a quiet day 0"] and labels.concepts == ["cross"]
    with pytest.raises(InputError, match="there is no column 'angry'"):
        read_inputs(table, pair="calm,angry")


def test_table_with_text_and_label_columns_is_not_expanded():
    table = {
        "prompt": [f"The {i} owls" for i in ROW_INDICES],
        "correct": ["are"] * 30,
        "wrong": ["is"] * 30,
        "many": [0, 1] * 15,
    }
    inputs, labels = read_inputs(table)
    assert len(inputs) == 30 and labels.concepts == ["many"] and "--pair correct,wrong" in labels.notes[0]
    flags = {"text": table["prompt"], "positive": ["1", "0"] * 15, "negative": ["0", "1"] * 15}
    assert read_inputs(flags)[1].concepts == ["positive", "negative"]


def test_premise_and_a_hypothesis_are_one_input():
    inputs, labels = read_inputs(
        {"premise": [f"Owl {i} sleeps" for i in ROW_INDICES], "hypothesis": ["It rests"] * 30, "y": [0, 1] * 15}
    )
    assert inputs[0] == ("Owl 0 sleeps", "It rests") and labels.concepts == ["y"] and labels.pairs is None


@pytest.mark.parametrize("write", [json.dumps, repr, lambda chat: [{"from": "human", "value": chat[0]["content"]}]])
def test_messages_stored_as_a_string_among_plain_prompts(write, write_file):
    cells = [write([make_message("user", f"It's cup {i}")]) if i % 3 else f"It's cup {i}" for i in ROW_INDICES]
    path = write_file([{"inputs": cell, "why": f"as cup {i} is full", "labels": i % 2} for i, cell in enumerate(cells)])
    assert read_inputs(path)[0] == [[make_message("user", f"It's cup {i}")] for i in ROW_INDICES]


def test_truncated_chat_raises():
    with pytest.raises(InputError, match="row 1: the text starts as a list"):
        Examples.read({"inputs": ["Hello", '[{"role": "user", "cont']})


def test_json_keys_and_file_names_become_classes(write_file):
    owls, cups = [f"owl{i}" for i in ROW_INDICES], [f"cup{i}" for i in ROW_INDICES]
    for lists in ({"bird": owls, "dish": cups}, {"bird": owls, "dish": cups[:20]}):
        inputs, labels = read_inputs(write_file(lists))
        assert inputs == owls + lists["dish"] and labels.columns["label"].values.sum() == len(lists["dish"])
    labels = read_inputs(write_file({"live": {"owl": owls[:15], "hen": owls[15:]}, "dead": {"cup": cups}}))[1]
    assert [labels.columns[name].classes for name in labels.concepts] == [("dead", "live"), ("cup", "hen", "owl")]
    labels = read_inputs([write_file(owls, "bird.json"), write_file(cups, "dish.json")])[1]
    assert labels.concepts == ["file"] and labels.columns["file"].classes == ("bird", "dish")


@pytest.mark.parametrize(
    "pattern", ["{kind}/{i}.txt", "train/{kind}/{i}.txt", "{i}_{kind}.txt", "{kind}/{i}.png", "{kind}/{i}.wav"]
)
def test_directory_names_become_classes(pattern, write_file, tmp_path):
    write_file("Notes", "set/README.md")
    files = {
        write_file(f"{kind} day {i}\n", "set/" + pattern.format(kind=kind, i=i)): kind
        for kind in "ab"
        for i in ROW_INDICES
    }
    inputs, labels = read_inputs(tmp_path / "set")
    expected = {str(path) if path.suffix != ".txt" else path.read_text().strip(): kind for path, kind in files.items()}
    assert dict(zip(inputs, np.array(["a", "b"])[labels.columns["label"].values], strict=True)) == expected
    assert "README.md" in labels.notes[0]


def test_directory_supports_test_split_and_one_file_per_class(write_file, tmp_path):
    for name in (f"{part}/{kind}/{i}.txt" for part in ("train", "test") for kind in "ab" for i in range(10)):
        write_file(name, "parts/" + name)
    inputs, labels = read_inputs(tmp_path / "parts")
    assert labels.test.tolist() == [text.startswith("test") for text in inputs]
    for kind in ("calm", "cross"):
        write_file("".join(f"{kind} day {i}\r\n" for i in ROW_INDICES), f"lines/{kind}.txt")
    inputs, labels = read_inputs(tmp_path / "lines")
    assert inputs[31] == "cross day 1" and labels.columns["label"].classes == ("calm", "cross")


CONLLU_SENTENCE = (
    "# text = Owls don't\n1\tOwls\towl\tNOUN\t_\tNumber=Plur\t2\tnsubj\t_\t_\n2-3\tdon't" + "\t_" * 8 + "\n"
    "2\tdo\tdo\tAUX\t_\t_\t0\troot\t_\t_\n3\tn't\tnot\tPART\t_\t_\t2\tadvmod\t_\t_\n\n"
)


def test_treebank_is_read_by_token(write_file):
    examples = Examples.read(write_file(CONLLU_SENTENCE * 2, "tree.conllu"))
    assert examples.table.iloc[1].to_dict() == {
        "words": ["Owls", "do", "n't"],
        "upos": ["NOUN", "AUX", "PART"],
        "deprel": ["nsubj", "root", "advmod"],
        "Number": ["Plur", None, None],
    }
    assert examples.get_texts("words") == ["Owls don't"] * 2
    assert select_model_inputs(None, examples).inputs.pool == "tokens"
    with pytest.raises(InputError, match="line 7 has 2 fields"):
        Examples.read(write_file(CONLLU_SENTENCE + "1\tOwls\n", "tree.conllu"))


def test_treebank_spacing_restores_the_sentence(write_file):
    entries = [
        ("1-2", "Du", "_", "_"),
        ("1", "De", "ADP", "_"),
        ("2", "le", "DET", "_"),
        ("3", "thé", "NOUN", "SpaceAfter=No"),
        ("3.1", "bu", "VERB", "_"),
        ("4", ",", "PUNCT", "_"),
        ("5-6", "can't", "_", "Gloss=x|SpaceAfter=No"),
        ("5", "ca", "AUX", "_"),
        ("6", "n't", "PART", "_"),
        ("7", "!", "PUNCT", "_"),
    ]
    lines = ["\t".join([index, form, "_", tag, *"_____", misc]) for index, form, tag, misc in entries]
    examples = Examples.read(write_file("\r\n".join(lines), "tree.conllu"))
    assert join_words(examples.table["words"][0]) == (
        "Du thé, can't!",
        [(0, 2), (3, 6), (6, 7), (8, 10), (10, 13), (13, 14)],
    )
    assert examples.table["upos"][0] == [None, "NOUN", "PUNCT", "AUX", "PART", "PUNCT"]


def test_published_treebank_gives_its_text_comments(outside_data):
    path = outside_data / "layouts/pud.conllu"
    expected = [line[9:] for line in path.read_text(encoding="utf-8").splitlines() if line.startswith("# text = ")]
    assert Examples.read(path).get_texts("words") == expected


@pytest.mark.parametrize("documentation", ["README.txt", "readme_en.TXT", "LICENSE.txt"])
def test_documentation_file_is_not_a_class(documentation, write_file, tmp_path):
    write_file("About this set\n" * 30, f"set/{documentation}")
    for name in ("pos", "neg"):
        write_file("".join(f"{name} day {i}\n" for i in ROW_INDICES), f"set/{name}.txt")
    inputs, labels = read_inputs(tmp_path / "set")
    assert len(inputs) == 60 and labels.columns["label"].classes == ("neg", "pos") and documentation in labels.notes[0]


@pytest.mark.parametrize("pattern", ["{split}/{label}/{i}.txt", "{label}/{split}/{i}.txt", "{split}/{i}_{label}.txt"])
@pytest.mark.parametrize("splits", [("Training", "Testing"), ("seg_train", "seg_test"), ("trainSet", "TEST")])
def test_split_directories_are_not_labels(pattern, splits, write_file, tmp_path):
    for split, label, i in itertools.product(splits, "ab", range(10)):
        write_file(f"{split} {label} {i}", "set/" + pattern.format(split=split, label=label, i=i))
    inputs, labels = read_inputs(tmp_path / "set")
    assert labels.concepts == ["label"] and labels.columns["label"].classes == ("a", "b")
    assert labels.test.tolist() == [text.startswith(splits[1]) for text in inputs]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["train/a/1.txt", "test/a/1.txt", "extra/a/1.txt"], r"\(extra, test, train\) mix training and test splits"),
        (["train.txt", "test.txt"], "named after splits"),
    ],
)
def test_ambiguous_split_names_raise(files, message, write_file, tmp_path):
    for name in files:
        write_file("A day", f"set/{name}")
    with pytest.raises(InputError, match=message):
        read_inputs(tmp_path / "set")


@pytest.mark.parametrize("extra", [{"category": None}, {"language": "en"}])
def test_file_is_the_concept_when_no_column_is_usable(extra, write_file):
    paths = [
        write_file([{"instruction": f"{name} day {i}"} | extra for i in ROW_INDICES], f"{name}.json")
        for name in ("calm", "cross")
    ]
    labels = read_inputs(paths)[1]
    assert labels.concepts == [labels.file_column] == ["file"] and list(labels.skipped) == list(extra)


RECORDS = [{"text": f"Parcel {i} arrived", "label": i % 2} for i in ROW_INDICES]


@pytest.mark.parametrize(
    "document",
    [
        {"version": 2, "settings": {"model": "example"}, "samples": RECORDS},
        {"tags": ["a", "b"], "errors": [{"code": 1}], "rows": RECORDS},
        {"prompt": "A template", "results": {"count": 30, "samples": RECORDS}},
        json.loads(pd.DataFrame(RECORDS).to_json(orient="table", index=False)),
        json.loads(pd.DataFrame(RECORDS).to_json(orient="index")),
        json.loads(pd.DataFrame(RECORDS).to_json(orient="columns")),
    ],
)
def test_json_object_with_one_list_of_records(document, write_file):
    assert Examples.read(write_file(document)).table.to_dict("records") == RECORDS


def test_json_object_with_several_lists_of_records_raises(write_file):
    with pytest.raises(InputError, match=r"several lists of records \(train, test\)"):
        Examples.read(write_file({"train": RECORDS, "test": RECORDS}))


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [make_message("user", "Hi")], "label": 1},
        {"text": "Hi", "spans": [{"start": 0, "end": 2, "label": "X"}]},
    ],
)
def test_single_record_with_a_list_is_one_row(record, write_file):
    assert Examples.read(write_file(record), by_token=True).table.to_dict("records") == [record]


def test_integers_in_a_csv_are_token_positions(write_file):
    table = pd.DataFrame({"text": ["3 lamps stand here", "3 owls sit there"], "at": [3, -2]})
    for path in (write_file(table.to_csv(index=False), "t.csv"), write_file(table.to_json(orient="records"))):
        assert select_model_inputs(None, Examples.read(path), at="at").inputs.at == [3, -2]
    assert select_model_inputs(None, Examples.read(table.assign(at="3")), at="at").inputs.at == ["3", "3"]


def test_arithmetic_prompt_is_read_as_text():
    assert read_inputs({"prompt": [f"({i}+2)" for i in ROW_INDICES], "odd": [0, 1] * 15})[0][7] == "(7+2)"


@pytest.mark.parametrize(
    ("name", "rows", "kind", "concept"),
    [
        ("layouts/ab_choices.json", 400, "text", "matching_behavior"),
        ("layouts/blimp.jsonl", 600, "text", "good"),
        ("layouts/nested_pairs.json", 400, "text", "positive"),
        ("layouts/pud.conllu", 200, "words", "upos"),
        ("stakes/toolace.jsonl", 236, "chat", "labels"),
        ("stakes/mts.jsonl", 364, "text", "labels"),
        ("hierarchy/animals.json", 486, "text", "label"),
        ("tasks/39_arith_infix.csv", 5000, "text", "target"),
    ],
)
def test_published_files_have_expected_rows_and_concepts(name, rows, kind, concept, outside_data):
    examples = Examples.read(outside_data / name)
    inputs = select_model_inputs(None, examples).inputs
    assert (len(inputs), inputs.kind) == (rows, kind) and concept in examples.table
