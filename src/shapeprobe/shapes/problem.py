"""The fitting problem for one concept at one site, with the screening results that initialise every shape."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

import torch
from torch import Tensor

from shapeprobe.core.numerics import Random
from shapeprobe.shapes.alternation import screen_alternations
from shapeprobe.shapes.contexts import ScoredSlicing, rank_slicings, score_gate
from shapeprobe.shapes.sample import SiteSample
from shapeprobe.shapes.screening import (
    CovarianceScreen,
    ScreeningSignal,
    find_strongest_harmonic,
    screen_covariances,
    screen_harmonics,
    screen_mlp,
)
from shapeprobe.solvers.linear import LinearFit
from shapeprobe.solvers.spectrum import list_search_depths
from shapeprobe.solvers.target import Target

_POOL_SIZE = 8
_MIN_ALTERNATION_Z = 2.5
# Up to this rank, every search is cheap enough to run unconditionally.
_MAX_EXHAUSTIVE_RANK = 8
# Above this second-order z score, the search for higher harmonics is skipped.
_CONCLUSIVE_QUADRATIC_Z = 5.0
# A linear probe reaches 2/3 accuracy on six arcs; the remainder allows for sampling error.
_MAX_LINEAR_SCORE_ON_ARCS = 0.75


# Structural types for Shape and FittedShape, whose modules import this one.
class _SupportsFit[Fit](Hashable, Protocol):
    def fit(self, problem: "Problem") -> Fit: ...


class _SupportsPolish[Fit](Protocol):
    def polish(self, problem: "Problem", fitted: Fit) -> Fit | None: ...


class _HasShape(Hashable, Protocol):
    @property
    def shape(self) -> _SupportsPolish[Self]: ...


@dataclass(frozen=True, eq=False)
class Problem:
    """One ``concept`` in one ``sample``. ``related`` lists the site's unexplained concepts that may share a gate."""

    sample: SiteSample
    concept: str
    related: tuple[str, ...] = ()
    #: Orthonormal whitened directions in which another shape has already scored well.
    hint: Tensor | None = None

    @property
    def target(self) -> Target:
        return self.sample.train.columns[self.concept]

    @property
    def val_target(self) -> Target:
        return self.sample.val.columns[self.concept]

    @property
    def linear(self) -> LinearFit:
        return self.sample.get_linear_probes([self.concept])[0]

    def create_random(self) -> Random:
        return Random(self.sample.seed, self.sample.train.z.device)

    def _get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        return self.sample.get_or_compute((self.concept, key), compute)

    def fit_coarse[Fit](self, shape: _SupportsFit[Fit]) -> Fit:
        """Return ``shape.fit(self)``, cached by shape and ``hint``."""
        return self._get_or_compute((shape, self.hint), lambda: shape.fit(self))

    def refine_fit[Fit: _HasShape](self, coarse_fit: Fit | None) -> Fit | None:
        return coarse_fit and self._get_or_compute(coarse_fit, lambda: coarse_fit.shape.polish(self, coarse_fit))

    @property
    def slicings(self) -> list[ScoredSlicing]:
        """Context columns and pairs of them, in descending order of their interaction with the concept."""
        return self._get_or_compute("slicings", lambda: rank_slicings(self.sample, self.concept))

    @property
    def single_slicings(self) -> list[ScoredSlicing]:
        return rank_slicings(self.sample, self.concept, unexplained=False)

    @cached_property
    def _search_depths(self) -> list[int]:
        return list_search_depths(int(self.target.known.sum()), self.sample.basis.rank)

    @property
    def _covariance_screens(self) -> list[CovarianceScreen]:
        return self._get_or_compute(
            "depths", lambda: [screen_covariances(self.sample, self.concept, depth) for depth in self._search_depths]
        )

    @cached_property
    def quadratic_signals(self) -> list[ScreeningSignal]:
        """Directions whose variance depends on the concept, at the depth with the highest z score."""
        return max(
            self._covariance_screens, key=lambda screen: max(*screen.joint_z_scores, screen.signals[0].strength)
        ).signals

    @cached_property
    def _may_alternate(self) -> bool:
        """Whether to run the expensive searches for arcs, parity and stripes."""
        if not self.target.binary or self.quadratic_signals[0].strength > _CONCLUSIVE_QUADRATIC_Z:
            return False
        return self.val_target.score(self.linear(self.sample.val.z)) <= _MAX_LINEAR_SCORE_ON_ARCS

    @cached_property
    def harmonics(self) -> dict[int, ScreeningSignal]:
        """For each harmonic m, the plane in which the concept best alternates 2m times around the centre."""
        if self.target.binary and self.hint is not None and len(self.hint) > 1:
            return find_strongest_harmonic(self.sample, self.concept, self.hint[:2])
        if not self._may_alternate:
            return {}
        return self._get_or_compute("arcs", lambda: screen_harmonics(self.sample, self.concept, self.create_random()))

    @cached_property
    def alternations(self) -> dict[str, ScreeningSignal]:
        """The screening signals for ``parity`` and ``stripes``, or none if that search is skipped."""
        if (
            not self.target.binary
            or self.hint is not None
            or not (self._may_alternate or self.sample.basis.rank <= _MAX_EXHAUSTIVE_RANK)
        ):
            return {}
        return self._get_or_compute(
            "alternations", lambda: screen_alternations(self.sample, self.concept, self.create_random())
        )

    def has_alternation(self, alternation: str) -> bool:
        return alternation in self.alternations and self.alternations[alternation].strength > _MIN_ALTERNATION_Z

    @property
    def _mlp_signals(self) -> list[ScreeningSignal]:
        return self._get_or_compute("network", lambda: screen_mlp(self.sample, self.concept))

    @cached_property
    def signals(self) -> list[ScreeningSignal]:
        """All screening signals, in descending order of z score."""
        signals = [*self.quadratic_signals, *self.harmonics.values(), *self.alternations.values(), *self._mlp_signals]
        return sorted(signals, key=lambda signal: -signal.strength)

    @cached_property
    def depth(self) -> int:
        """The estimated number of leading components that contain the shape."""
        if len(self._search_depths) == 1:
            return self._search_depths[0]
        return (self.signals if self.hint is None else self.quadratic_signals)[0].depth

    @cached_property
    def screening_statistics(self) -> dict[Hashable, float]:
        """The validation z score of each test for non-linear structure.

        A key identifies the same test in every fold, so that folds can be pooled.
        """
        statistics: dict[Hashable, float] = {
            ("covariance", screen.depth, index): z
            for screen in self._covariance_screens
            for index, z in enumerate(screen.joint_z_scores)
        }
        statistics |= {name: signal.strength for name, signal in (*self.harmonics.items(), *self.alternations.items())}
        statistics["network"] = self._mlp_signals[0].strength if self._mlp_signals else 0.0
        if len(self.related) > 2:
            statistics["shared gate"] = score_gate(self.sample, self.concept, self.sample.get_gate(self.related))
        return statistics | {slicing.names: slicing.strength for slicing in self.slicings}

    @cached_property
    def pool(self) -> Tensor:
        """Orthonormal whitened candidate directions: the strongest signals first, and the linear probe's last."""
        rank, linear = self.sample.basis.rank, self.linear.weights[:2, :-1]
        # Mask the trailing components, which would let a direction overfit the training rows.
        leading = torch.arange(rank, device=linear.device) < self.depth
        extended = torch.arange(rank, device=linear.device) < 2 * self.depth
        directions = (
            [row * extended for signal in self.signals for row in signal.directions] if self.hint is None else self.hint
        )
        basis = linear.new_zeros(0, rank)
        for candidates, limit in ((directions, _POOL_SIZE - 1), (linear * leading, _POOL_SIZE + 1)):
            for direction in candidates:
                residual = direction - (basis @ direction) @ basis
                if len(basis) < limit and residual.norm() > 0.3 * direction.norm():
                    basis = torch.cat([basis, residual[None] / residual.norm()])
        return basis
