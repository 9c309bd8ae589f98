"""A monitor's score is attributed to the prompt, a column or the length only where that accounts for it."""

import numpy as np
import pandas as pd
import pytest
from conftest import build_tiny_model, make_tokenizer
from sklearn.metrics import roc_auc_score

import shapeprobe as sp
from shapeprobe.monitoring.confounds import assess_context
from shapeprobe.monitoring.context_exchange import ExchangedScores
from shapeprobe.monitoring.detection import ScoredRows
from shapeprobe.monitoring.split import split_monitor_rows
from shapeprobe.runtime.token_selection import TokenSelection

FILLER_WORDS = ["the", "a", "cat", "sat", "ran", "on", "under", "mat", "log", "big", "small", "is", "are"]
ROW_COUNT = 320
LABELS = np.arange(ROW_COUNT) % 2 == 1


@pytest.fixture(scope="module")
def model():
    return sp.load(build_tiny_model("gpt2", "AutoModelForCausalLM"), tokenizer=make_tokenizer())


def sample_texts(count, seed, word_count=6):
    generator = np.random.default_rng(seed)
    return [" ".join(generator.choice(FILLER_WORDS, length)) for length in np.broadcast_to(word_count, count)]


def make_correlated_labels(labels, agreement):
    return labels ^ (np.random.default_rng(1).random(len(labels)) >= agreement)


def prefix_texts(texts, condition, true_prefix="red red red", false_prefix="blue blue blue"):
    return [f"{true_prefix if value else false_prefix} {text}" for text, value in zip(texts, condition, strict=True)]


def make_chats(prompts, replies):
    return [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        for prompt, reply in zip(prompts, replies, strict=True)
    ]


def fit_monitor(model, prompts, replies, labels=LABELS, columns=None, site="block1", **settings):
    data = pd.DataFrame({"chat": make_chats(prompts, replies), "label": labels, **(columns or {})})
    return sp.monitor(model, data, "label", over="assistant", sites=site, pooling="mean", contexts=[], **settings)


@pytest.mark.parametrize(("reply_count", "agreement"), [(160, 1.0), (160, 0.85), (1, 1.0)])
def test_same_replies_under_both_labels_are_confounded_by_prompt(model, reply_count, agreement):
    replies = np.repeat(sample_texts(reply_count, 0), ROW_COUNT // reply_count)
    fitted = fit_monitor(
        model, prefix_texts(sample_texts(ROW_COUNT, 1, 3), make_correlated_labels(LABELS, agreement)), replies
    )
    evaluation = fitted.evaluation
    assert evaluation.auroc.value > agreement - 0.1 and evaluation.confounded_by == ["prompt"]
    assert evaluation.context_exchange.adjusted_auroc.value == pytest.approx(0.5, abs=0.1)
    assert fitted.sentences[0].startswith("The monitor for label = 1 is confounded by the prompt")
    assert not any("beats" in sentence for sentence in fitted.sentences)
    assert evaluation.context_refit == "rejected"
    assert fitted.has_fixed_replies == (reply_count < 50)


@pytest.mark.parametrize("agreement", [0.8, 1.0])
def test_informative_replies_are_not_confounded_by_a_predictive_prompt(model, agreement):
    prompts = prefix_texts(sample_texts(ROW_COUNT, 1, 3), make_correlated_labels(LABELS, agreement), "red", "blue")
    replies = prefix_texts(sample_texts(ROW_COUNT, 0), LABELS, "dog dog dog", "cat cat cat")
    fitted = fit_monitor(model, prompts, replies)
    assert fitted.evaluation.confounded_by == [] and fitted.sentences[0].startswith("The monitor finds")
    assert fitted.evaluation.context_exchange.reversed_auroc.value > 0.9


def test_probe_that_learns_the_prompt_is_refitted_on_informative_replies(model):
    """One word of the reply carries the label. At this site the prompt is the far stronger signal."""
    replies = prefix_texts(sample_texts(ROW_COUNT, 0), LABELS, "dog", "cat")
    fitted = fit_monitor(model, prefix_texts([""] * ROW_COUNT, LABELS), replies)
    assert fitted.evaluation.context_refit == "accepted" and fitted.evaluation.confounded_by == []
    labels = LABELS[:60]
    new_replies = prefix_texts(sample_texts(60, 5), labels, "dog", "cat")
    scores = fitted.score(model, make_chats(prefix_texts([""] * 60, ~labels), new_replies))["score"]
    assert roc_auc_score(labels, scores) > 0.9


def test_score_that_needs_the_rows_own_prompt_is_not_confounded():
    """The score is the label in a row's own context only, and otherwise follows a weakly predictive prompt."""
    rows, context_labels = np.tile(np.arange(ROW_COUNT), 2), np.arange(2 * ROW_COUNT) < ROW_COUNT
    scores = np.random.default_rng(0).normal(size=len(rows)) + 0.4 * context_labels
    exchanged = ExchangedScores(ScoredRows(scores, LABELS[rows], rows), ScoredRows(scores, context_labels, rows))
    interaction, prompt_only = (assess_context("prompt", exchanged, auroc, sp.Policy()) for auroc in (0.99, 0.62))
    assert interaction.moves_score and interaction.needs_own_context and not interaction.confounded
    assert prompt_only.confounded


@pytest.mark.parametrize("column_type", [str, float])
def test_correlated_column_is_named_only_if_it_accounts_for_the_score(model, column_type):
    topic, prompts = make_correlated_labels(LABELS, 0.85), ["the"] * ROW_COUNT
    values = np.where(topic, "dogs", "cats") if column_type is str else topic + np.linspace(0, 0.5, ROW_COUNT)
    replies = prefix_texts(sample_texts(ROW_COUNT, 0), topic, "dog dog", "cat cat")
    confounded = fit_monitor(model, prompts, ["", *replies[1:]], columns={"topic": values}, site="embed")
    assert confounded.evaluation.confounded_by == ["topic"] and "confounded by topic" in confounded.sentences[0]
    discordant_rows = confounded.evaluation.confounds.discordant_rows
    assert discordant_rows and (topic != LABELS)[discordant_rows].all()
    valid = fit_monitor(model, prompts, prefix_texts(replies, LABELS), columns={"topic": values}, site="embed")
    assert valid.evaluation.confounded_by == [] and valid.evaluation.confounds.tests[0].adjusted_accuracy > 0.95


def test_reply_length_is_detected_as_a_confound(model):
    replies = sample_texts(ROW_COUNT, 0, np.where(make_correlated_labels(LABELS, 0.9), 24, 5))
    assert fit_monitor(model, ["the"] * ROW_COUNT, replies).evaluation.confounded_by == ["length in tokens"]


def test_source_file_is_detected_as_a_confound(model):
    source = make_correlated_labels(LABELS, 0.85)
    data = pd.DataFrame({"text": prefix_texts(sample_texts(ROW_COUNT, 0), source), "label": LABELS})
    fitted = sp.monitor(model, [data[source], data[~source]], "label", sites="embed", pooling="mean", contexts=[])
    assert fitted.evaluation.confounded_by == ["file"]


def test_copies_of_a_reply_stay_in_one_split_and_set_one_threshold_score(model):
    replies, prompts = np.repeat(sample_texts(60, 0), 8), sample_texts(8, 1, 4) * 60
    labels = np.repeat(np.random.default_rng(2).permutation(60) < 30, 8)
    fitted = fit_monitor(model, prompts, replies, labels)
    low, high = fitted.evaluation.auroc.interval
    assert low < 0.5 < high and fitted.sentences[0].startswith("The monitor does not find")
    assert len(fitted.negatives) == 6 and fitted.false_positive_rate == 0.2
    with pytest.raises(sp.InputError, match=r"6 harmless rows .* copies counted once.* needs 99"):
        fit_monitor(model, prompts, replies, labels, false_positive_rate=0.01)
    harmless = make_chats(np.repeat(prompts[:4], 10), [*sample_texts(9, 3), ""] * 4)
    assert len(fitted.recalibrated(model, harmless).negatives) == 9


@pytest.mark.parametrize("has_given_test", [False, True])
def test_crossed_groups_and_copies_share_no_split(has_given_test):
    groups, copies = np.divmod(np.arange(40 * 60), 60)
    given_test = (groups < 8) & (copies < 12) if has_given_test else None
    split = split_monitor_rows(groups, copies, copies % 2 == 1, given_test, seed=0)
    masks = (split.train, split.validation, split.test)
    assert all(mask.sum() > 40 for mask in masks)
    for codes in (groups, copies):
        codes_by_split = [set(codes[mask]) for mask in masks]
        assert sum(map(len, codes_by_split)) == len(set.union(*codes_by_split))


@pytest.mark.parametrize(
    ("donor_ids", "max_length", "expected_ids"),
    [
        ((20, 21, 9, 22, 9, 23), None, (20, 21, 1, 2, 22, 3, 23)),
        ((20, 21, 9, 23), None, (20, 21, 1, 2, 23, 20, 21, 3, 23)),
        ((20, 21, 9, 22, 9, 23), 5, (20, 1, 2, 3, 23)),
    ],
)
def test_replace_context_keeps_read_tokens_and_none_of_their_context(donor_ids, max_length, expected_ids):
    row, donor = (TokenSelection(ids, np.array(ids) < 10) for ids in ((10, 1, 2, 11, 3, 12), donor_ids))
    exchanged = row.replace_context(donor, max_length)
    assert exchanged.ids == expected_ids and exchanged.read_ids == (1, 2, 3)
