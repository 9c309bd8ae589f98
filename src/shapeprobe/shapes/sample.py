"""The training and validation rows of one site, to which shapes are fitted. Test rows are excluded."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shapeprobe.solvers.gate import learn_gate
from shapeprobe.solvers.linear import LinearFit, fit_linear, tune_linear, warn_unconverged
from shapeprobe.solvers.logistic import DesignMatrix, StreamedDesignMatrix
from shapeprobe.solvers.mlp import MLPFit, fit_mlp
from shapeprobe.solvers.spectrum import choose_default_depth
from shapeprobe.solvers.target import Target
from shapeprobe.solvers.whitening import WhiteningBasis


@dataclass(frozen=True, eq=False)
class WhitenedRows:
    x: Tensor  # activations
    z: Tensor  # whitened activations
    columns: Mapping[str, Target]
    groups: Tensor  # group IDs; the rows of a group count as one observation


class SampleRows(NamedTuple):
    """The training or the validation rows that a sample is made from."""

    x: Tensor
    columns: Mapping[str, Target]
    groups: Tensor


@dataclass(frozen=True, eq=False)
class StreamedRows:
    """A site whose training rows exceed memory: an iterator over its row blocks, and their training labels."""

    blocks: Callable[[], Iterable[tuple[int, Tensor]]]
    target: Callable[[str], Target]


class SiteSample:
    """One site's training and validation rows with all label columns, and a cache of fitted probes."""

    def __init__(
        self,
        train: SampleRows,
        val: SampleRows,
        *,
        seed: int = 0,
        contexts: Iterable[str] | None = None,
        subspace: Tensor | None = None,
        overflow: StreamedRows | None = None,
    ) -> None:
        self.basis = (
            WhiteningBasis.fit(train.x, damp_sparse=True, keep_dominant=True)
            if subspace is None
            else WhiteningBasis.fit_in_subspace(train.x, subspace)
        )
        self.train, self.val = (WhitenedRows(x, self.basis(x), columns, groups) for x, columns, groups in (train, val))
        self.contexts = list(train.columns if contexts is None else contexts)
        self.seed = seed
        self._overflow, self._subspace = overflow, subspace
        self._linear: dict[str, LinearFit] = {}
        self._mlp: dict[str, MLPFit] = {}
        self._cache: dict[Hashable, Any] = {}

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the cached value for ``key``, calling ``compute()`` on a cache miss."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def select_rows(self, train: Tensor, val: Tensor) -> "SiteSample":
        """Return a sample of the rows that ``train`` and ``val`` select, with a refitted basis."""
        parts = (
            SampleRows(
                rows.x[selected],
                {name: target[selected] for name, target in rows.columns.items()},
                rows.groups[selected],
            )
            for rows, selected in ((self.train, train), (self.val, val))
        )
        return SiteSample(*parts, seed=self.seed, contexts=(), subspace=self._subspace)

    @cached_property
    def design(self) -> DesignMatrix:
        return DesignMatrix(self.train.z)

    def tune_probes(self, train: list[Target], val: list[Target], *, coarse: bool = False) -> list[LinearFit]:
        """Fit linear probes, choosing the penalty's strength and metric (standardised or whitened) on ``val``."""
        variance = self.basis.variance
        fits = tune_linear(
            self.design, train, self.val.z, val, [1 / variance, torch.ones_like(variance)], coarse=coarse
        )
        warn_unconverged(fits, train)
        return fits

    def get_linear_probes(self, names: Iterable[str]) -> list[LinearFit]:
        names = list(names)
        if missing := [name for name in names if name not in self._linear]:
            fits = self.tune_probes(*self._get_targets(missing))
            if self._overflow is not None:
                fits = self._refit_streamed(self._overflow, missing, fits)
            self._linear.update(zip(missing, fits, strict=True))
        return [self._linear[name] for name in names]

    def _refit_streamed(self, overflow: StreamedRows, names: list[str], fits: list[LinearFit]) -> list[LinearFit]:
        targets = [overflow.target(name) for name in names]
        # Scale the penalty inversely with the row count, so that the prior is unchanged.
        row_fractions = [self.train.columns[t.name].known.sum() / t.known.sum() for t in targets]
        penalties = [fit.penalty * fraction for fit, fraction in zip(fits, row_fractions, strict=True)]
        fits = fit_linear(StreamedDesignMatrix(overflow.blocks, self.basis), targets, penalties, starts=fits)
        warn_unconverged(fits, targets)
        return fits

    def get_context_probe(self, name: str) -> LinearFit:
        """Return the linear probe for the column ``name``. A numeric column is first thresholded at its mean."""
        key = f"{name}\0slices" if self.train.columns[name].numeric else name
        if key not in self._linear:
            self._linear[key] = self.tune_probes(
                *([rows.columns[name].to_categorical()] for rows in (self.train, self.val)), coarse=True
            )[0]
        return self._linear[key]

    @cached_property
    def depth(self) -> int:
        """The number of leading components that the training row count supports."""
        return choose_default_depth(len(self.train.z), self.basis.rank)

    def get_mlp_probes(self, names: Iterable[str], *, shared: bool = False) -> list[MLPFit]:
        names = list(names)
        if missing := [name for name in names if name not in self._mlp]:
            train, val = self._get_targets(missing)
            fits = fit_mlp(self.train.z, train, self.val.z, val, self.basis.variance, self.seed, shared=shared)
            self._mlp.update(zip(missing, fits, strict=True))
        return [self._mlp[name] for name in names]

    def get_gate(self, names: tuple[str, ...], depth: int | None = None) -> LinearFit:
        """Return one gate for the concepts ``names``, learned without context labels in ``depth`` components."""
        depth = depth or self.depth

        def fit_gate() -> LinearFit:
            selected = [*range(depth), self.basis.rank]
            linear_fits = [replace(fit, weights=fit.weights[:, selected]) for fit in self.get_linear_probes(names)]
            gate = learn_gate(self.train.z[:, :depth], self._get_targets(names)[0], linear_fits, self.seed)
            weights = gate.weights.new_zeros(1, self.basis.rank + 1)
            weights[:, selected] = gate.weights
            return replace(gate, weights=weights)

        return self.get_or_compute(("gate", names, depth), fit_gate)

    def _get_targets(self, names: Iterable[str]) -> tuple[list[Target], list[Target]]:
        return [self.train.columns[n] for n in names], [self.val.columns[n] for n in names]
