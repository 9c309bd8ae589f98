"""The bag-of-words baseline: how well the words of each text predict its labels, with no network."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.core.text import is_media_path
from shapeprobe.data.splits import Fold
from shapeprobe.solvers.target import Target

_MAX_VOCABULARY_SIZE = 1000
_MAX_TRAINING_ROWS = 20_000
_PENALTIES = (0.3, 3.0, 30.0, 300.0)


def score_bag_of_words(dataset: Dataset) -> dict[str, float]:
    """Return each subject's bag-of-words test score on the run's split; empty if the inputs are not texts."""
    if (texts := dataset.labels.texts) is None or all(map(is_media_path, texts)):
        return {}
    if (features := _encode_words(texts)) is None:
        return {}
    by_split = (_score_subjects(part, features) for part in dataset.partition_by_split())
    return {subject: score for scores in by_split for subject, score in scores.items()}


def _score_subjects(dataset: Dataset, features: sparse.csr_array) -> dict[str, float]:
    folds = dataset.split.folds[: dataset.split.scored]
    targets = [dataset.columns[concept] for concept in dataset.concepts]
    by_fold, test_rows = [_predict_test_rows(features, targets, fold) for fold in folds], dataset.get_rows("test")
    scores = {
        target.name: min(target[test_rows].score(torch.cat(logits)), 1.0)
        for target, *logits in zip(targets, *by_fold, strict=True)
    }
    return {subject: fmean(scores[name] for name in members) for subject, members in dataset.subjects.items()}


def _encode_words(texts: Sequence[str]) -> sparse.csr_array | None:
    """Return ``[rows, words]`` indicators of the most frequent words and punctuation marks in ``texts``."""
    from sklearn.feature_extraction.text import CountVectorizer

    if not any(text.strip() for text in texts):
        return None
    pattern = r"\w+|[^\w\s]"
    vectorizer = CountVectorizer(
        binary=True, max_features=_MAX_VOCABULARY_SIZE, token_pattern=pattern, dtype=np.float32
    )
    return sparse.csr_array(vectorizer.fit_transform(texts))


def _predict_test_rows(features: sparse.csr_array, targets: list[Target], fold: Fold) -> list[Tensor]:
    """Fit ridge regression for all ``targets`` at once, and predict with each one's best validation penalty."""
    train_rows = fold.train[:: -(-len(fold.train) // _MAX_TRAINING_ROWS)]
    template, train = targets[0].weights, features[train_rows]
    train_targets = [target[template.new_tensor(train_rows, dtype=torch.long)] for target in targets]
    # Weighted responses have mean 0, and give a rare class as much influence as a common one.
    responses = torch.cat([t.centred * t.weights[:, None] * t.known.sum() for t in train_targets], 1)
    # Centring cancels exactly for a word that is in every row, which needs float64.
    counts = torch.from_numpy((train.T @ train).toarray()).to(template.device, torch.float64)
    mean = counts.diagonal() / len(train_rows)
    ridges = counts.new_tensor(_PENALTIES)[:, None] + torch.zeros_like(mean)
    factors = torch.linalg.cholesky(counts - len(train_rows) * mean.outer(mean) + ridges.diag_embed())
    coefficients = torch.cholesky_solve(counts.new_tensor(train.T @ responses.cpu().numpy()), factors).float()
    mean = mean.float()

    def predict_rows(rows: NDArray[np.int64]) -> tuple[Tensor, ...]:
        outputs = torch.stack([template.new_tensor(features[rows] @ w.cpu().numpy()) - mean @ w for w in coefficients])
        return outputs.split([target.output_count for target in targets], -1)

    predictions, parts = [], map(predict_rows, (train_rows, fold.val, fold.test))
    for target, train_target, fitted, validation, test in zip(targets, train_targets, *parts, strict=True):
        # The intercept centres the outputs between the classes, or on a number's mean.
        offset = (train_target.weights @ (train_target.encoded * target.numeric - fitted))[:, None]
        validation_target = target[template.new_tensor(fold.val, dtype=torch.long)]
        best = (validation_target.score_rows(validation + offset) @ validation_target.weights).argmax()
        predictions.append((test + offset)[best])
    return predictions
