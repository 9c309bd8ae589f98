"""Probes with scikit-learn's conventions. ``Y`` may have many columns; they are fitted together."""

from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.model_selection import GroupShuffleSplit
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.core.numerics import apply_linear, select_analysis_device, use_torch_defaults
from shapeprobe.solvers.mlp import fit_mlp
from shapeprobe.solvers.ridge import compute_ridge_path
from shapeprobe.solvers.row_identity import compute_duplicate_ids
from shapeprobe.solvers.seeds import RandomState, resolve_seed
from shapeprobe.solvers.standardised import fit_standardised
from shapeprobe.solvers.target import Target
from shapeprobe.solvers.whitening import WhiteningBasis


class _BaseProbe(BaseEstimator):
    device: str | None

    def _to_tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.require(array, np.float32, ["C", "W"])).to(select_analysis_device(self.device))

    def _validate_training_data(self, X: ArrayLike, Y: ArrayLike) -> tuple[Tensor, NDArray[Any]]:
        x, y = _to_numpy(X), _to_numpy(Y)
        x, y = validate_data(
            self, x, y, skip_check_array=_can_skip_validation(x, y), multi_output=True, dtype=np.float32
        )
        self._is_single_column = y.ndim == 1
        return self._to_tensor(x), np.asarray(y).reshape(len(y), -1)

    def _validate_rows(self, X: ArrayLike) -> Tensor:
        check_is_fitted(self)
        return self._to_tensor(validate_data(self, _to_numpy(X), reset=False, dtype=np.float32))

    def _store_affine(self, mean: Tensor, coef: Tensor, offset: Tensor) -> None:
        self.coef_ = coef.double().cpu().numpy()
        self.intercept_ = (offset.double() - coef.double() @ mean.double()).cpu().numpy()
        self._affine = (mean, coef, offset)

    def _apply_affine(self, X: ArrayLike) -> Tensor:
        x = self._validate_rows(X)
        mean, coef, offset = self._affine
        return apply_linear(x - mean, coef) + offset

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _to_numpy(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return values
    return (values.float() if values.is_floating_point() else values).detach().cpu().numpy()


def _can_skip_validation(x: Any, y: Any) -> bool:
    """Whether scikit-learn's validation would leave ``x`` and ``y`` unchanged. On small data it is as slow as a fit."""
    return (
        type(x) is type(y) is np.ndarray
        and (x.dtype, x.ndim) == (np.float32, 2)
        and y.dtype.kind in "biu"
        and y.ndim in (1, 2)
        and len(x) == len(y)
        and min(x.size, y.size) > 0
        and bool(np.isfinite(np.einsum("ij->", x)))
    )


class _BaseClassifier(ClassifierMixin, _BaseProbe):
    def _encode_targets(self, y: NDArray[Any], device: torch.device, balanced: bool) -> list[Target]:
        targets, classes = [], []
        for index, column in enumerate(y.T):
            names, codes = np.unique(column, return_inverse=True)
            if names.dtype.kind not in "biu":
                check_classification_targets(names)
            if len(names) < 2:
                raise InputError(f"column {index} of Y has only one class")
            values = torch.from_numpy(codes).to(device)
            known = torch.ones_like(values, dtype=torch.bool)
            targets.append(Target(f"column {index}", values, known, tuple(map(str, names)), balanced=balanced))
            classes.append(names)
        self._classes = classes
        self._empty_targets = [target[:0] for target in targets]
        shared = all(np.array_equal(names, classes[0]) for names in classes) and len(classes[0]) == 2
        self.classes_ = classes[0] if shared else self._unwrap_single_column(classes)
        return targets

    def _unwrap_single_column(self, values: list[Any]) -> Any:
        return values[0] if self._is_single_column else values

    def _compute_logits(self, X: ArrayLike) -> list[Tensor]:
        return list(self._apply_affine(X).split([target.output_count for target in self._empty_targets], 1))

    def _is_multilabel(self) -> bool:
        return not self._is_single_column and all(target.binary for target in self._empty_targets)

    def decision_function(self, X: ArrayLike) -> Any:
        """Compute the probe's logits for each row of ``X``.

        Parameters
        ----------
        X : array of shape (row_count, width)

        Returns
        -------
        ndarray or list of ndarray
            One array if ``Y`` has one dimension or all its columns are binary, else a list with one for each column.

        Examples
        --------
        >>> probe = sp.MeanDifferenceProbe().fit([[0.0], [2.0]], ["no", "yes"])
        >>> probe.decision_function([[0.0], [3.0]]).tolist()
        [-2.0, 4.0]
        """
        logits = [column.squeeze(1).double().cpu().numpy() for column in self._compute_logits(X)]
        return np.stack(logits, 1) if self._is_multilabel() else self._unwrap_single_column(logits)

    def predict_proba(self, X: ArrayLike) -> Any:
        """Compute the class probabilities of each row of ``X``.

        Parameters
        ----------
        X : array of shape (row_count, width)

        Returns
        -------
        ndarray or list of ndarray
            ``rows × classes``, or a list with one such array for each column of ``Y``. Where all the columns are
            binary, one ``rows × columns`` array with the probability of each column's second class.

        Examples
        --------
        >>> sp.MeanDifferenceProbe().fit([[0.0], [2.0]], ["no", "yes"]).predict_proba([[1.0]]).tolist()
        [[0.5, 0.5]]
        """
        columns = [torch.nn.functional.pad(c, (int(c.shape[1] == 1), 0)) for c in self._compute_logits(X)]
        probabilities = [column.double().softmax(1).cpu().numpy() for column in columns]
        return (
            np.stack([c[:, 1] for c in probabilities], 1)
            if self._is_multilabel()
            else self._unwrap_single_column(probabilities)
        )

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Predict the most probable class of each row of ``X``.

        Parameters
        ----------
        X : array of shape (row_count, width)

        Returns
        -------
        ndarray of shape (row_count,) or (row_count, columns)

        Examples
        --------
        >>> sp.MeanDifferenceProbe().fit([[0.0], [2.0]], ["no", "yes"]).predict([[3.0]]).tolist()
        ['yes']
        """
        parts = zip(self._compute_logits(X), self._empty_targets, self._classes, strict=True)
        columns = [names[target.predict_values(logits).cpu().numpy()] for logits, target, names in parts]
        return columns[0] if self._is_single_column else np.stack(columns, 1)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy on ``X``, averaged over the columns of ``y``.

        Parameters
        ----------
        X : array of shape (row_count, width)
        y : array of shape (row_count,) or (row_count, columns)
            The true classes.
        sample_weight : array of shape (row_count,), optional
            The weight of each row.

        Returns
        -------
        float

        Examples
        --------
        >>> sp.MeanDifferenceProbe().fit([[0.0], [2.0]], ["no", "yes"]).score([[3.0], [4.0]], ["yes", "no"])
        0.5
        """
        predicted = self.predict(X)
        is_correct = (predicted == np.reshape(_to_numpy(y), predicted.shape)).reshape(len(predicted), -1)
        return float(np.average(is_correct.mean(1), weights=_to_numpy(sample_weight)))


def _draw_validation_mask(x: Tensor, groups: ArrayLike | None, seed: int) -> Tensor:
    """Return a row mask that selects 20% of ``groups``. By default, duplicate rows of ``x`` form a group."""
    groups = compute_duplicate_ids(x) if groups is None else groups
    _, rows = next(GroupShuffleSplit(1, test_size=0.2, random_state=seed).split(x, groups=groups))
    val_mask = torch.zeros(len(x), dtype=torch.bool, device=x.device)
    val_mask[rows] = True
    return val_mask


class LinearProbe(_BaseClassifier):
    """Logistic regression on standardised ``X``, with scikit-learn's objective ``C · Σ loss + ½‖w‖²``.

    Each column of ``Y`` is one concept, with two classes or more. The columns are fitted together.

    Parameters
    ----------
    C : float, optional
        The inverse of the penalty's strength. By default it is tuned per column on a 20% validation split, and the
        probe is then refitted on all rows. The split keeps together the ``groups`` passed to ``fit``, or otherwise
        duplicate rows.
    class_weight : "balanced" or dict, optional
        As in scikit-learn. A dict maps classes to weights, and applies to every column.
    tol : float, default 1e-4
        The convergence tolerance for the mean objective. Smaller values are more accurate and slower.
    random_state : int, RandomState or None, default 0
        Seeds the validation split for tuning ``C``. ``None`` uses a new seed for each fit.
    device : str, optional
        The device to fit on. By default a CUDA GPU if there is one, else the CPU.

    Attributes
    ----------
    coef_ : ndarray of shape (outputs, width)
        In the units of ``X``: one row for each binary column, and one for each class of any other.
    intercept_ : ndarray of shape (outputs,)
    classes_ : ndarray or list of ndarray
        The classes in sorted order; a list with one array for each column unless all have the same two.
    C_ : float or list of float
        The ``C`` that was used; one for each column if ``Y`` has two dimensions.
    converged_ : bool
        Whether every column reached ``tol``. If not, ``fit`` also warns.

    Examples
    --------
    >>> X = np.random.default_rng(0).standard_normal((500, 20))
    >>> Y = X[:, :3] > 0
    >>> probe = sp.LinearProbe().fit(X[:400], Y[:400])
    >>> probe.coef_.shape, probe.score(X[400:], Y[400:]) > 0.9
    ((3, 20), True)
    """

    def __init__(
        self,
        C: float | None = None,
        *,
        class_weight: Literal["balanced"] | dict[Any, float] | None = None,
        tol: float = 1e-4,
        random_state: RandomState = 0,
        device: str | None = None,
    ) -> None:
        self.C = C
        self.class_weight = class_weight
        self.tol = tol
        self.random_state = random_state
        self.device = device

    @use_torch_defaults()
    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit every column of ``y``.

        Parameters
        ----------
        X : array of shape (row_count, width)
        y : array of shape (row_count,) or (row_count, columns)
            The class labels.
        groups : array of shape (row_count,), optional
            Rows of one group stay together when ``C`` is tuned.

        Returns
        -------
        self

        Examples
        --------
        >>> sp.LinearProbe().fit(X, Y, groups=np.arange(500) // 5).converged_
        True
        """
        if self.C is not None and not self.C > 0:
            raise InputError(f"C must be positive, not {self.C}")
        if self.class_weight not in (None, "balanced") and not isinstance(self.class_weight, dict):
            raise InputError(f"class_weight must be None, 'balanced' or a dict, not {self.class_weight!r}")
        x, labels = self._validate_training_data(X, y)
        targets = self._encode_targets(labels, x.device, self.class_weight == "balanced")
        totals = [float(len(x))] * len(targets)
        if isinstance(self.class_weight, dict):
            for k, (classes, column) in enumerate(zip(self._classes, labels.T, strict=True)):
                class_weights = compute_class_weight(self.class_weight, classes=classes, y=column)
                targets[k] = replace(targets[k], emphasis=tuple(class_weights.tolist()))
                totals[k] = float(class_weights @ targets[k].class_counts.cpu().numpy())
        strengths = None if self.C is None else [1 / (self.C * total) for total in totals]
        val_mask = _draw_validation_mask(x, groups, resolve_seed(self.random_state)) if strengths is None else None
        fit = fit_standardised(x, targets, strengths, val_mask, self.tol)
        self._store_affine(fit.mean, fit.coef, fit.offset)
        self.C_ = self._unwrap_single_column(
            [1 / (n * strength) for n, strength in zip(totals, fit.strengths, strict=True)]
        )
        self.converged_ = fit.converged
        return self


class MeanDifferenceProbe(_BaseClassifier):
    """A nearest-centroid classifier. For two classes ``coef_`` is the difference of their means.

    Units are not standardised and there is nothing to tune, so ``coef_`` is the standard steering direction.

    Parameters
    ----------
    device : str, optional
        The device to fit on. By default a CUDA GPU if there is one, else the CPU.

    Attributes
    ----------
    coef_ : ndarray of shape (outputs, width)
        In the units of ``X``: one row for each binary column, and one for each class of any other.
    intercept_ : ndarray of shape (outputs,)
    classes_ : ndarray or list of ndarray
        The classes in sorted order; a list with one array for each column unless all have the same two.

    Examples
    --------
    >>> X = np.array([[0.0, 1.0], [0.0, 3.0], [4.0, 1.0], [4.0, 3.0]])
    >>> probe = sp.MeanDifferenceProbe().fit(X, ["no", "no", "yes", "yes"])
    >>> probe.coef_.tolist(), probe.predict([[3.0, 0.0]]).tolist()
    ([[4.0, 0.0]], ['yes'])
    """

    def __init__(self, *, device: str | None = None) -> None:
        self.device = device

    @use_torch_defaults()
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Find the class means of every column of ``y``.

        Parameters
        ----------
        X : array of shape (row_count, width)
        y : array of shape (row_count,) or (row_count, columns)
            The class labels.

        Returns
        -------
        self

        Examples
        --------
        >>> sp.MeanDifferenceProbe().fit([[0.0], [2.0]], ["no", "yes"]).coef_.tolist()
        [[2.0]]
        """
        x, labels = self._validate_training_data(X, y)
        centre = x.mean(0)
        x = x - centre
        rows = []
        for target in self._encode_targets(labels, x.device, balanced=True):
            means = target.compute_class_means(x)
            weights = torch.cat([means, -0.5 * means.square().sum(1, keepdim=True)], 1)
            rows.append(weights.diff(dim=0) if target.binary else weights)
        weights = torch.cat(rows)
        self._store_affine(centre, weights[:, :-1], weights[:, -1])
        return self


class MLPProbe(_BaseClassifier):
    """A network with one hidden layer for each column, with early stopping on a 20% validation split.

    The split keeps together the ``groups`` passed to ``fit``, or otherwise duplicate rows.

    Parameters
    ----------
    shared : bool, default False
        Share one wider hidden layer among all columns, which suits related concepts such as a board's squares.
    random_state : int, RandomState or None, default 0
        Seeds the validation split, the initial weights and the batches. ``None`` uses a new seed for each fit.
    device : str, optional
        The device to fit on. By default a CUDA GPU if there is one, else the CPU.

    Attributes
    ----------
    classes_ : ndarray or list of ndarray
        The classes in sorted order; a list with one array for each column unless all have the same two.
    curves_
        The losses during training; a list with one curve for each column if ``Y`` has two dimensions.

    Examples
    --------
    >>> X = np.random.default_rng(0).standard_normal((1000, 4))
    >>> xor = X[:, 0] * X[:, 1] > 0
    >>> probe = sp.MLPProbe().fit(X[:800], xor[:800])
    >>> probe.score(X[800:], xor[800:]) > 0.9
    True
    """

    def __init__(self, *, shared: bool = False, random_state: RandomState = 0, device: str | None = None) -> None:
        self.shared = shared
        self.random_state = random_state
        self.device = device

    @use_torch_defaults()
    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Train on every column of ``y``.

        Parameters
        ----------
        X : array of shape (row_count, width)
        y : array of shape (row_count,) or (row_count, columns)
            The class labels.
        groups : array of shape (row_count,), optional
            Rows of one group stay together when the validation rows are drawn.

        Returns
        -------
        self

        Examples
        --------
        >>> sp.MLPProbe().fit(X, xor, groups=np.arange(1000) // 5).classes_.tolist()
        [False, True]
        """
        x, labels = self._validate_training_data(X, y)
        targets = self._encode_targets(labels, x.device, balanced=False)
        seed = resolve_seed(self.random_state)
        val_mask = _draw_validation_mask(x, groups, seed)
        self._basis = WhiteningBasis.fit(x)
        z = self._basis(x)
        train_targets, val_targets = [t[~val_mask] for t in targets], [t[val_mask] for t in targets]
        self._fits = fit_mlp(
            z[~val_mask], train_targets, z[val_mask], val_targets, self._basis.variance, seed, shared=self.shared
        )
        self.curves_ = self._unwrap_single_column([fit.curve for fit in self._fits])
        return self

    def _compute_logits(self, X: ArrayLike) -> list[Tensor]:
        return self.logits(self._validate_rows(X))

    def logits(self, x: Tensor) -> list[Tensor]:
        """Compute each column's logits, differentiably with respect to ``x``.

        Parameters
        ----------
        x : Tensor of shape (row_count, width)
            In float32, on the probe's device.

        Returns
        -------
        list of Tensor
            One for each column of ``Y``.

        Examples
        --------
        >>> import torch
        >>> probe.logits(torch.ones(1, 4, requires_grad=True))[0].requires_grad
        True
        """
        z, hidden = self._basis(x), {}
        for fit in self._fits:
            if id(fit.first) not in hidden:
                hidden[id(fit.first)] = fit.compute_hidden(z)
        return [fit.compute_output(hidden[id(fit.first)]) for fit in self._fits]


class RidgeProbe(RegressorMixin, _BaseProbe):
    """Ridge regression on standardised ``X``, with scikit-learn's objective ``Σ error² + alpha · ‖w‖²``.

    Parameters
    ----------
    alpha : float, optional
        The penalty's strength. By default each column's is chosen from ``ALPHAS`` by exact leave-one-out error, which
        is optimistically biased if rows are grouped: pass ``alpha`` in that case.
    device : str, optional
        The device to fit on. By default a CUDA GPU if there is one, else the CPU.

    Attributes
    ----------
    coef_ : ndarray of shape (columns, width), or (width,) if ``Y`` has one dimension
        In the units of ``X``.
    intercept_ : ndarray of shape (columns,), or float
    alpha_ : ndarray of shape (columns,), or float
        The ``alpha`` that was used.

    Examples
    --------
    >>> X = np.random.default_rng(0).standard_normal((200, 2))
    >>> sp.RidgeProbe().fit(X, 3 * X[:, 0] - X[:, 1]).coef_.round(2).tolist()
    [3.0, -1.0]
    """

    ALPHAS = np.logspace(-3, 6, 19)

    def __init__(self, alpha: float | None = None, *, device: str | None = None) -> None:
        self.alpha = alpha
        self.device = device

    @use_torch_defaults()
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit every column of ``y``.

        Parameters
        ----------
        X : array of shape (row_count, width)
        y : array of shape (row_count,) or (row_count, columns)
            The regression targets.

        Returns
        -------
        self

        Examples
        --------
        >>> sp.RidgeProbe(alpha=1.0).fit(X, 2 * X).coef_.shape
        (2, 2)
        """
        if self.alpha is not None and not self.alpha >= 0:
            raise InputError(f"alpha must not be negative, not {self.alpha}")
        x, labels = self._validate_training_data(X, y)
        values = self._to_tensor(labels)
        offset = values.mean(0)
        # Exact leave-one-out errors require exactly whitened rows, hence float64.
        basis = WhiteningBasis.fit(x.double())
        alphas = self._to_tensor(self.ALPHAS if self.alpha is None else np.array([self.alpha]))
        weights, errors = compute_ridge_path(basis(x), values - offset, alphas[:, None] / (len(x) * basis.variance))
        best = errors.argmin(0)
        self._store_affine(basis.mean, weights[best, torch.arange(len(best))] @ basis.whiten.T, offset)
        self.alpha_ = alphas[best].cpu().numpy()
        if self._is_single_column:
            self.coef_, self.intercept_, self.alpha_ = self.coef_[0], self.intercept_[0], self.alpha_[0]
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Predict the regression targets of each row of ``X``.

        Parameters
        ----------
        X : array of shape (row_count, width)

        Returns
        -------
        ndarray of shape (row_count,) or (row_count, columns)

        Examples
        --------
        >>> sp.RidgeProbe().fit(X, 3 * X[:, 0]).predict([[2.0, 0.0]]).round(2).tolist()
        [6.0]
        """
        predicted = self._apply_affine(X).double().cpu().numpy()
        return predicted[:, 0] if self._is_single_column else predicted
