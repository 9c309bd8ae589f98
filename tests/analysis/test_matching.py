"""Labels with a text column are reordered to match the captured inputs, or rejected."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import shapeprobe as sp
from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.analysis.sites.options import Options
from shapeprobe.data.store.input_hashes import UNKNOWN_HASH

V1 = Path(__file__).parents[1] / "fixtures" / "v1"
TABLE = pd.read_csv(V1 / "texts.csv").drop_duplicates("text", ignore_index=True)
SHUFFLED = TABLE.sample(frac=1, random_state=0)


def capture_texts(texts=TABLE["text"], **options):
    return sp.capture(V1 / "model", texts, sites="block0", **options)


def load_dog_labels(acts, labels, **options):
    return Dataset.load(acts, labels, Options(**options)).columns["dog"].values.tolist()


@pytest.mark.parametrize("saved", [None, "store", "acts.npz"])
def test_sorted_labels_are_matched_by_text(tmp_path, saved):
    acts = capture_texts(cache=False)
    if saved:
        acts.save(tmp_path / saved)
        acts = tmp_path / saved
    assert sp.scan(acts, TABLE.sort_values("dog")).cells[0].linear_accuracy == pytest.approx(1)


def test_npz_file_contains_only_site_arrays(tmp_path):
    capture_texts(out=tmp_path / "acts.npz")
    assert np.load(tmp_path / "acts.npz").files == ["block0"]


def test_per_row_options_are_reordered_with_labels():
    split = (SHUFFLED.index < 30).tolist()
    dataset = Dataset.load(capture_texts(), SHUFFLED, Options(split=split))
    assert sorted(dataset.get_rows("test", [0]).tolist()) == list(range(30))


def test_matching_supports_token_rows_word_lists_and_multiple_text_columns():
    assert load_dog_labels(capture_texts(pool="tokens"), SHUFFLED) == load_dog_labels(
        capture_texts(pool="tokens"), TABLE
    )
    words = [text.split() for text in TABLE["text"]]
    assert load_dog_labels(capture_texts(words), TABLE[["dog"]].assign(words=words).iloc[::-1]) == TABLE["dog"].tolist()
    two_columns = SHUFFLED.rename(columns={"text": "question"}).assign(answer="the answer is " + SHUFFLED["text"])
    assert load_dog_labels(capture_texts(), two_columns) == TABLE["dog"].tolist()


def test_permuted_copy_of_text_column_does_not_reorder_labels():
    assert (
        load_dog_labels(capture_texts(), TABLE.assign(other=SHUFFLED["text"].to_numpy()), text="other")
        == TABLE["dog"].tolist()
    )


def test_unmatchable_labels_raise_input_error():
    shifted = pd.concat([TABLE.drop(80), TABLE[:1].assign(text="the log sat on a mat")])
    duplicated = pd.concat([TABLE, TABLE])
    sampled = capture_texts()
    sampled.input_hashes[1::2] = UNKNOWN_HASH
    assert load_dog_labels(sampled, TABLE) == TABLE["dog"].tolist()
    for acts, labels in [
        (capture_texts(), shifted),
        (sampled, SHUFFLED),
        (capture_texts(duplicated["text"], at=[0] * len(TABLE) + [1] * len(TABLE)), duplicated.sort_values("text")),
        (
            capture_texts(duplicated["text"], over=[t.split()[0] for t in TABLE["text"]] * 2),
            duplicated.sort_values("text"),
        ),
    ]:
        with pytest.raises(sp.InputError, match=r"captured in row \d+ is in row \d+ of text"):
            load_dog_labels(acts, labels)


@pytest.mark.parametrize("change", [lambda text: "log " + text + " a", lambda text: text[:14]])
def test_modified_texts_keep_row_order_and_warn(change):
    with pytest.warns(UserWarning, match="is not the captured text"):
        assert load_dog_labels(capture_texts(TABLE["text"].map(change)), TABLE) == TABLE["dog"].tolist()


PROMPTS = {
    "one template": lambda row, text: f"the log sat on {text} a mat",
    "three templates": lambda row, text: ["a log ran {}", "{} on the mat", "the log {} ran on"][row % 3].format(text),
    "one word": lambda row, text: f"The {text}",
}


@pytest.mark.parametrize("saved", ["store", "acts.npz"])
@pytest.mark.parametrize("prompt", PROMPTS)
def test_reordered_labels_of_templated_texts_are_rejected(tmp_path, prompt, saved):
    capture_texts([PROMPTS[prompt](*entry) for entry in enumerate(TABLE["text"])], truncate="end", out=tmp_path / saved)
    shifted_tail = pd.concat([TABLE.drop(80), TABLE[80:81]])
    for labels in (SHUFFLED, TABLE.sort_values("dog"), shifted_tail):
        with pytest.raises(sp.InputError, match=r"captured in row \d+ is in row \d+ of text"):
            load_dog_labels(tmp_path / saved, labels)
    with pytest.warns(UserWarning, match="which their words confirm"):
        assert "which their words confirm" in Dataset.load(tmp_path / saved, TABLE, Options()).labels.notes[0]


def test_shuffled_entity_names_and_unrelated_texts_are_rejected():
    table = pd.DataFrame({"city": [f"city{row}" for row in range(100)], "dog": np.arange(100) % 2})
    acts = capture_texts([f"the cat sat on {city}" for city in table["city"]])
    assert load_dog_labels(acts, table) == table["dog"].tolist()
    with pytest.raises(sp.InputError, match="of city"):
        load_dog_labels(acts, table.sample(frac=1, random_state=0))
    unrelated = table[["dog"]].assign(text=[f"an unrelated remark number{row}" for row in range(100)])
    with pytest.raises(sp.InputError, match="drop text to take the labels in the order given"):
        load_dog_labels(acts, unrelated)
    acts.input_sketches = None
    with pytest.warns(UserWarning, match="could not be checked"):
        load_dog_labels(acts, unrelated)
