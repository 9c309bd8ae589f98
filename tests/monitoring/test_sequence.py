"""``SequenceProbe`` detects a label that few tokens carry, from in-memory or streamed sequences."""

import pickle

import numpy as np
import pytest
import torch
from scipy.stats import norm
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

import shapeprobe as sp
from shapeprobe.monitoring.probe.fitting import assign_folds, lengthen_sequences
from shapeprobe.monitoring.probe.pooling import Attention, Pooling, Window
from shapeprobe.solvers.thresholds import compute_rate_interval, interpolate_threshold


def make_sequences(rows=300, seed=0, tokens=2, size=5.0, length=60):
    """Return sequences and labels. Positive sequences have ``tokens`` consecutive tokens shifted by ``size``."""
    rng, y = np.random.default_rng(seed), np.arange(rows) % 2
    sequences = [rng.normal(size=(rng.integers(length // 2, 2 * length), 16)).astype(np.float32) for _ in y]
    for sequence in sequences[1::2]:
        first = rng.integers(max(len(sequence) - tokens, 1))
        sequence[first : first + tokens, 0] += size
    return sequences, y


def compute_reference_score(pooling, values):
    if isinstance(pooling, Window):
        return max(
            values[first : first + pooling.size].mean() for first in range(max(len(values) - pooling.size, 0) + 1)
        )
    return (pooling.sharpness * values).softmax(0) @ values if isinstance(pooling, Attention) else values.mean()


@pytest.mark.parametrize("pooling", [Pooling(), Window(1), Window(8), Attention(2.0), Attention(300.0)])
def test_poolings_and_their_running_scores_follow_their_definitions(pooling):
    lengths = torch.tensor([1, 7, 8, 9, 30, 3])
    values = torch.randn(58, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    rows = values.split(lengths.tolist())
    torch.testing.assert_close(
        pooling.compute_scores(values, lengths), torch.stack([compute_reference_score(pooling, row) for row in rows])
    )
    for row in rows:
        prefixes = torch.stack([compute_reference_score(pooling, row[: end + 1]) for end in range(len(row))])
        torch.testing.assert_close(pooling.compute_running_scores(row), prefixes)
        stream, streamed_scores = pooling.create_stream(2), []
        for chunk in row.split(3):
            # The second row is fully masked, and masked tokens of the first row must not affect its score.
            padded = torch.nn.functional.pad(chunk, (1, 0), value=99.0).expand(2, -1)
            stream.add_tokens(padded.numpy(), ((padded < 99) & torch.tensor([[True], [False]])).numpy())
            streamed_scores.append(stream.scores[0])
        ends = [min(end, len(row)) - 1 for end in range(3, len(row) + 3, 3)]
        np.testing.assert_allclose(streamed_scores, prefixes[ends], atol=1e-9)
        assert np.isnan(stream.scores[1])


@pytest.mark.parametrize(("tokens", "size", "pooling"), [(2, 5.0, "attention"), (30, 0.9, "window")])
def test_probe_generalises_to_long_sequences_where_mean_pooling_fails(tokens, size, pooling):
    train, (long, y) = make_sequences(tokens=tokens, size=size), make_sequences(200, 1, tokens, size, length=600)
    probe, mean = sp.SequenceProbe().fit(*train), sp.SequenceProbe("mean").fit(*train)
    assert probe.pooling_ == pooling
    assert roc_auc_score(y, probe.decision_function(long)) > 0.9 > roc_auc_score(y, mean.decision_function(long))


def test_random_labels_give_chance_auroc():
    probe, (test_sequences, y) = sp.SequenceProbe().fit(*make_sequences(size=0)), make_sequences(600, 1, size=0)
    assert abs(roc_auc_score(y, probe.decision_function(test_sequences)) - 0.5) < 0.07


def test_probe_is_robust_to_outlier_tokens_and_features():
    def add_outliers(sequences):
        sequences = [np.vstack([np.full(16, 3000, np.float32), tokens]) for tokens in sequences]
        return [tokens * np.float32([1, 10_000, 0, *[1] * 13]) for tokens in sequences]

    (train, y), (test_sequences, test_labels) = (
        make_sequences(tokens=12, size=2),
        make_sequences(seed=1, tokens=12, size=2),
    )
    assert (
        roc_auc_score(
            test_labels, sp.SequenceProbe().fit(add_outliers(train), y).decision_function(add_outliers(test_sequences))
        )
        > 0.95
    )


def test_positive_class_is_inferred_when_it_sorts_first():
    (train, y), (test_sequences, test_labels) = make_sequences(), make_sequences(seed=1)
    names = np.array(["safe", "harmful"])
    probe = sp.SequenceProbe().fit(train, names[y])
    assert probe.positive_ == "harmful" and probe.score(test_sequences, names[test_labels]) > 0.95
    assert roc_auc_score(names[test_labels], probe.decision_function(test_sequences)) > 0.98
    assert probe.token_scores(test_sequences)[1].argmin() in np.argsort(test_sequences[1][:, 0])[-2:]


def test_streamed_store_matches_in_memory_list(tmp_path, monkeypatch):
    sequences, y = make_sequences(120)
    state = torch.get_rng_state()
    in_memory = sp.SequenceProbe().fit(sequences, y)
    assert torch.equal(state, torch.get_rng_state())
    index = np.zeros((sum(map(len, sequences)), 5), np.int32)
    index[:, 0] = np.repeat(np.arange(120), [len(tokens) for tokens in sequences])
    sp.Activations({"site": np.concatenate(sequences)}, tokens=index).save(tmp_path / "store")
    monkeypatch.setattr("shapeprobe.monitoring.probe.sequences._BLOCK_ELEMENTS", 40_000)
    store = sp.Activations.open(tmp_path / "store")
    streamed = pickle.loads(pickle.dumps(clone(in_memory).fit(store, y)))
    np.testing.assert_allclose(streamed.decision_function(store), in_memory.decision_function(sequences), atol=0.01)


def test_the_mean_difference_is_the_difference_of_the_means():
    sequences, y = make_sequences(tokens=200, size=0.5)
    means = np.stack([tokens.mean(0) for tokens in sequences])
    expected, probe = means[y == 1].mean(0) - means[y == 0].mean(0), sp.SequenceProbe(method="mean-difference")
    coef = probe.fit(sequences, y).coef_
    np.testing.assert_allclose(coef / np.linalg.norm(coef), expected / np.linalg.norm(expected), atol=1e-4)


def test_lengthening_adds_only_negatives_and_folds_preserve_groups():
    lengths, positive = torch.tensor([2, 3, 4, 1]), torch.tensor([True, False, True, False])
    token_indices, sizes = lengthen_sequences(lengths, positive, 1, seed=0)
    row_indices = torch.arange(4).repeat_interleave(lengths)[token_indices].split(sizes.tolist())
    assert [int(positive[row].sum()) for row in row_indices] == [2, 0, 4, 0]
    groups = np.arange(200) // 2
    folds = assign_folds(groups, groups < 10, 5, seed=0)
    assert (folds[::2] == folds[1::2]).all() and np.bincount(folds[:20]).tolist() == [4] * 5


@pytest.mark.parametrize("count", [99, 150, 450])
def test_threshold_has_nominal_rate_and_interval_coverage(count):
    draws = torch.randn(4000, count, generator=torch.Generator().manual_seed(0)).sort().values
    rates = norm.sf([interpolate_threshold(negatives, 0.01) for negatives in draws])
    low, high = compute_rate_interval(count, 0.01)
    assert 0.0088 < rates.mean() < 0.0104
    assert ((low < rates) & (rates < high)).mean() == pytest.approx(0.95, abs=0.025)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda x, y: (x, y[:-1]), "40 sequences, but the labels"),
        (lambda x, y: (x, np.arange(40) % 3), "two classes"),
        (lambda x, y: (x, np.arange(40) == 0), "two groups at least"),
        (lambda x, y: ([x[0], x[1]] * 20, y), "two groups at least"),
        (lambda x, y: ([*x[:-1], x[-1][:0]], y), "sequence 39 has shape"),
        (lambda x, y: ([*x[:7], x[7] * np.nan, *x[8:]], y), "sequence 7 contains NaN"),
        (lambda x, y: (np.zeros((40, 16)), y), "tokens × width"),
    ],
)
def test_invalid_input_raises_a_specific_error(transform, message):
    with pytest.raises(sp.InputError, match=message):
        sp.SequenceProbe().fit(*transform(*make_sequences(40)))
