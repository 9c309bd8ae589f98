"""A scikit-learn classifier for sequence-level labels."""

from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from shapeprobe.core.errors import InputError, format_names, unknown
from shapeprobe.core.numerics import use_torch_defaults
from shapeprobe.monitoring.probe.fitting import Method, fit_sequences, select_poolings
from shapeprobe.monitoring.probe.pooling import PoolingName
from shapeprobe.monitoring.probe.sequences import Sequences
from shapeprobe.solvers.seeds import RandomState, resolve_seed
from shapeprobe.solvers.thresholds import infer_positive_index


class SequenceProbe(ClassifierMixin, BaseEstimator):
    """A binary classifier of token sequences, where only some tokens may carry the label.

    Each token is projected onto one direction, and the values are pooled by their mean, maximum moving average, or
    attention. The pooling is selected on a fifth of the rows, both unchanged and concatenated with ten negative rows,
    since a probe that is fitted on short texts is often applied to long ones. Sequences are not padded, and are
    streamed in blocks, so a store may be larger than memory.

    Parameters
    ----------
    pooling : {"auto", "mean", "window", "attention"}
        ``window`` is the maximum mean of 8, 32 or 64 consecutive tokens.
    method : {"logistic", "mean-difference"}
        The estimator of the direction.
    positive : optional
        The class that individual tokens indicate; the other class is its absence. The default is 1, true or yes. With
        other class names, both are tried.
    site : str, optional
        The site to read, if the activations contain several.
    random_state : int, RandomState or None
        The seed of the validation split. ``None`` uses a new seed for each fit.

    Attributes
    ----------
    classes_ : array
        The two classes, sorted. As in scikit-learn, a high score means the second.
    positive_
        The class that the pooling detects.
    pooling_ : str
        ``mean``, ``window`` or ``attention``.
    validation_ : dict
        Each pooling's AUROC on the validation rows, unchanged and lengthened. The selected pooling is first.
    coef_ : array
        The direction, in the units of the tokens.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> sequences, y = [rng.normal(size=(rng.integers(20, 80), 8)) for _ in range(200)], np.arange(200) % 2
    >>> for tokens in sequences[1::2]:
    ...     tokens[5, 0] += 6
    >>> probe = sp.SequenceProbe().fit(sequences[:150], y[:150])
    >>> probe.pooling_, probe.score(sequences[150:], y[150:]) > 0.9
    ('attention', True)
    """

    def __init__(
        self,
        pooling: Literal["auto"] | PoolingName = "auto",
        *,
        method: Method = "logistic",
        positive: Any = None,
        site: str | None = None,
        random_state: RandomState = 0,
    ) -> None:
        self.pooling = pooling
        self.method = method
        self.positive = positive
        self.site = site
        self.random_state = random_state

    @use_torch_defaults()
    def fit(self, X: Any, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the direction and choose the pooling.

        Parameters
        ----------
        X : list of arrays, or Activations
            A ``tokens × width`` array for each sequence, or activations captured with ``pool="tokens"``.
        y : array
            One of two classes for each sequence.
        groups : array, optional
            A group id for each sequence. The validation split never divides a group. By default duplicates form groups.

        Returns
        -------
        SequenceProbe
            The fitted estimator.

        Examples
        --------
        >>> sp.SequenceProbe(pooling="mean").fit(sequences, y, groups=np.arange(200) // 4).pooling_
        'mean'
        """
        poolings = select_poolings(self.pooling, self.method)
        sequences = Sequences.from_source(X, self.site)
        self.classes_, class_indices = np.unique(_convert_column(y, "labels", len(sequences)), return_inverse=True)
        if len(self.classes_) != 2:
            raise InputError(f"y must have two classes, not {len(self.classes_)}: {format_names(self.classes_)}")
        group_ids = None if groups is None else _convert_column(groups, "groups", len(sequences))
        seed = resolve_seed(self.random_state)
        fits = {
            class_index: fit_sequences(
                sequences, torch.from_numpy(class_indices == class_index), group_ids, poolings, self.method, seed
            )
            for class_index in self._get_class_indices()
        }
        class_index = max(fits, key=lambda class_index: fits[class_index][1][0].selection_score)
        self._scorer, trials = fits[class_index]
        self._sign, self.positive_, self.pooling_ = (
            2 * class_index - 1,
            self.classes_[class_index],
            self._scorer.pooling.name,
        )
        self.coef_, self.n_features_in_ = self._sign * self._scorer.direction.double().numpy(), sequences.width
        self.validation_ = {str(trial.pooling): (trial.auroc, trial.lengthened_auroc) for trial in trials}
        return self

    def _get_class_indices(self) -> list[int]:
        if self.positive is None:
            default_index = infer_positive_index([str(name) for name in self.classes_])
            return [1, 0] if default_index is None else [default_index]
        if self.positive not in self.classes_.tolist():
            raise unknown("class", self.positive, self.classes_)
        return [self.classes_.tolist().index(self.positive)]

    def decision_function(self, X: Any) -> NDArray[np.float64]:
        """Return the pooled score of each sequence in ``X``.

        Parameters
        ----------
        X : list of arrays, or Activations
            A ``tokens × width`` array for each sequence, or activations captured with ``pool="tokens"``.

        Returns
        -------
        array
            One score for each sequence; above zero for the second of ``classes_``. It is not a probability.

        Examples
        --------
        >>> probe.decision_function(sequences).shape
        (200,)
        """
        check_is_fitted(self)
        return self._sign * self._scorer.compute_scores(Sequences.from_source(X, self.site)).numpy()

    def predict(self, X: Any) -> NDArray[Any]:
        """Classify sequences, at the threshold that maximised balanced accuracy during fitting.

        Parameters
        ----------
        X : list of arrays, or Activations
            A ``tokens × width`` array for each sequence, or activations captured with ``pool="tokens"``.

        Returns
        -------
        array
            One class for each sequence.

        Examples
        --------
        >>> probe.predict(sequences[150:154]).tolist()
        [0, 1, 0, 1]
        """
        class_indices = self.decision_function(X) > 0
        return self.classes_[class_indices.astype(int)]

    def token_scores(self, X: Any) -> list[NDArray[np.float32]]:
        """Return the score of each token in ``X``, before pooling.

        Parameters
        ----------
        X : list of arrays, or Activations
            A ``tokens × width`` array for each sequence, or activations captured with ``pool="tokens"``.

        Returns
        -------
        list of arrays
            For each sequence, a value for each token, on the scale of ``decision_function``.

        Examples
        --------
        >>> int(probe.token_scores(sequences)[1].argmax())
        5
        """
        check_is_fitted(self)
        sequences = Sequences.from_source(X, self.site)
        values = self._sign * self._scorer.compute_token_values(sequences)
        return [row_values.numpy() for row_values in values.split(sequences.lengths.tolist())]


def _convert_column(values: ArrayLike, name: str, row_count: int) -> NDArray[Any]:
    column = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
    if column.shape != (row_count,):
        raise InputError(f"X has {row_count:,} sequences, but the {name} have shape {column.shape}")
    # NaN is the one value that differs from itself.
    if missing_rows := [row for row, cell in enumerate(column.tolist()) if cell is None or (cell == cell) is not True]:
        raise InputError(f"the {name} have a missing value in row {missing_rows[0]}")
    return column
