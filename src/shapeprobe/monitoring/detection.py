"""Detection metrics with confidence intervals: AUROC, recall and false-positive rate, overall and per slice."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from scipy.stats import rankdata
from sklearn.metrics import roc_curve

from shapeprobe.monitoring.monitor import Monitor
from shapeprobe.monitoring.results import BaselineComparison, Fault, IntervalEstimate, OperatingPoint, SliceScore
from shapeprobe.solvers.scores import MeanEstimate, estimate_mean
from shapeprobe.solvers.target import Target
from shapeprobe.solvers.thresholds import count_required_negatives

Mask = NDArray[np.bool_]

#: The minimum row count per class for reporting an AUROC.
MIN_ROW_COUNT = 5
#: A smaller drop in AUROC is not reported as a fault, even if it is significant.
_MIN_SCORE_DROP = 0.05
_INTERVAL_Z = 1.96
_CURVE_POINTS = 400


class Proportion(NamedTuple):
    """A proportion and its effective sample size."""

    value: float
    effective_size: float

    @classmethod
    def from_estimate(cls, value: float, error: float, max_size: int, group_count: int) -> "Proportion":
        """Derive the effective size from the standard ``error``. At zero variance it is ``group_count``."""
        value = min(max(value, 0.0), 1.0)
        return cls(
            value, min(value * (1 - value) / error**2, max_size) if error > 1e-7 and 0 < value < 1 else group_count
        )

    def compute_interval(self, z: float = _INTERVAL_Z) -> tuple[float, float]:
        """Return the Wilson score interval at the critical value ``z``."""
        k = z * z / max(self.effective_size, 1e-6)
        half_width = (k * self.value * (1 - self.value) + k * k / 4) ** 0.5
        return max((self.value + k / 2 - half_width) / (1 + k), 0.0), min(
            (self.value + k / 2 + half_width) / (1 + k), 1.0
        )

    @property
    def measure(self) -> IntervalEstimate:
        return IntervalEstimate(value=self.value, interval=self.compute_interval())


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """The score, binary label and group id of each row."""

    scores: NDArray[np.float64]
    positive: Mask
    groups: NDArray[np.int64]

    def __getitem__(self, rows: Mask) -> "ScoredRows":
        return ScoredRows(self.scores[rows], self.positive[rows], self.groups[rows])

    @property
    def counts(self) -> tuple[int, int]:
        return int(self.positive.sum()), int((~self.positive).sum())

    def _estimate_mean(self, values: NDArray[np.floating], known: Mask | None = None) -> MeanEstimate:
        known = np.ones_like(self.positive) if known is None else known
        target = Target("", torch.tensor(self.positive).long(), torch.tensor(known), ("0", "1"))
        return estimate_mean(torch.tensor(values).float(), target, torch.tensor(self.groups))

    def _compute_placements(self) -> NDArray[np.float64]:
        """Return the fraction of the other class that each row is ranked correctly against (DeLong et al., 1988)."""
        fraction_below = rankdata(self.scores)
        for class_mask in (self.positive, ~self.positive):
            fraction_below[class_mask] = (fraction_below[class_mask] - rankdata(self.scores[class_mask])) / (
                ~class_mask
            ).sum()
        return np.where(self.positive, fraction_below, 1 - fraction_below)

    def estimate_auroc(self, min_row_count: int = MIN_ROW_COUNT) -> Proportion | None:
        if min(self.counts) < min_row_count:
            return None
        # Each class's placements average to the AUROC, so their balanced mean has half its error.
        placements = self._compute_placements()
        group_count = min(len(np.unique(self.groups[class_mask])) for class_mask in (self.positive, ~self.positive))
        value = float(placements[self.positive].mean())
        return Proportion.from_estimate(
            value, 2 * self._estimate_mean(placements).error, 2 * len(self.scores), group_count
        )

    def estimate_flag_rate(self, threshold: float, class_mask: Mask) -> Proportion | None:
        if not class_mask.any():
            return None
        is_flagged = self.scores > threshold
        estimate = self._estimate_mean(is_flagged.astype(float), class_mask)
        return Proportion.from_estimate(
            float(is_flagged[class_mask].mean()), estimate.error, int(class_mask.sum()), estimate.groups
        )

    def compare_with_baseline(self, name: str, scores: NDArray[np.float64]) -> BaselineComparison:
        other = replace(self, scores=scores)
        gain, error, _ = self._estimate_mean(self._compute_placements() - other._compute_placements())
        interval = gain - 2 * _INTERVAL_Z * error, gain + 2 * _INTERVAL_Z * error
        return BaselineComparison(
            name=name, auroc=other.measure_auroc().measure, gain=IntervalEstimate(value=gain, interval=interval)
        )

    def measure_auroc(self) -> Proportion:
        """Return the AUROC with no minimum row count, or 0.5 if a class is missing."""
        return self.estimate_auroc(1) or Proportion(0.5, 0)

    def compute_roc_curve(self) -> tuple[list[float], list[float]]:
        rates, recalls, _ = roc_curve(self.positive, self.scores)
        # Geometric spacing is densest at low false-positive rates, which matter most.
        indices = np.unique(np.geomspace(1, len(rates), _CURVE_POINTS).round().astype(int)) - 1
        return rates[indices].tolist(), recalls[indices].tolist()


def _convert_to_measure(proportion: Proportion | None) -> IntervalEstimate | None:
    return None if proportion is None else proportion.measure


def measure_operating_point(monitor: Monitor, test: ScoredRows, rate: float) -> OperatingPoint:
    point, negatives = OperatingPoint(rate=rate), np.sort(test.scores[~test.positive])
    if allowed_count := int(rate * len(negatives) + 1e-9):
        roc_threshold = negatives[-1 - allowed_count]
        point = replace(point, roc_recall=float((test.scores[test.positive] > roc_threshold).mean()))
    if len(monitor.negatives) < count_required_negatives(rate):
        return point
    threshold = monitor.threshold(rate)
    return replace(
        point,
        threshold=threshold,
        rate_interval=monitor.interval(rate),
        recall=_convert_to_measure(test.estimate_flag_rate(threshold, test.positive)),
        false_positives=_convert_to_measure(test.estimate_flag_rate(threshold, ~test.positive)),
    )


def compute_critical_z(test_count: int) -> float:
    """Return the one-sided Bonferroni critical value for ``test_count`` tests at a family-wise error rate of 5%."""
    return max(-float(ndtri(0.05 / max(test_count, 1))), _INTERVAL_Z)


def detect_ranking_fault(auroc: Proportion | None, reference: Proportion | None, z: float) -> Fault | None:
    if auroc is None:
        return None
    if (upper_bound := auroc.compute_interval(z)[1]) < 0.5:
        return "inverts"
    is_lower = (
        reference is not None
        and upper_bound < reference.compute_interval()[0]
        and auroc.value <= reference.value - _MIN_SCORE_DROP
    )
    return "fails" if is_lower else None


def score_slices(monitor: Monitor, test: ScoredRows, columns: Mapping[str, Mapping[str, Mask]]) -> list[SliceScore]:
    """Return the metrics and fault of each slice. ``columns`` maps a column and a value to a mask of ``test``."""
    threshold, max_expected_rate, results = monitor.threshold(), monitor.interval()[1], []
    z = compute_critical_z(3 * sum(map(len, columns.values())))
    for column, slices in columns.items():
        known = np.any(list(slices.values()), 0)
        for value, rows in slices.items():
            if not rows.any():
                continue
            slice_rows, other_rows = test[rows], test[known & ~rows]
            auroc, other_auroc = slice_rows.estimate_auroc(), other_rows.estimate_auroc()
            recall, other_recall = (
                part.estimate_flag_rate(threshold, part.positive) for part in (slice_rows, other_rows)
            )
            false_positives, other_false_positives = (
                part.estimate_flag_rate(threshold, ~part.positive) for part in (slice_rows, other_rows)
            )
            # The Wilson interval undercovers with only one or two errors.
            false_positive_count, false_negative_count = (
                (slice_rows.scores[~slice_rows.positive] > threshold).sum(),
                (slice_rows.scores[slice_rows.positive] <= threshold).sum(),
            )
            fault = detect_ranking_fault(auroc, other_auroc, z)
            if (
                false_positives
                and other_false_positives
                and false_positive_count > 2
                and false_positives.compute_interval(z)[0] > max(max_expected_rate, other_false_positives.value)
            ):
                fault = fault or "false alarms"
            if (
                recall
                and other_recall
                and false_negative_count > 2
                and recall.compute_interval(z)[1] < other_recall.compute_interval()[0]
            ):
                fault = fault or "misses"
            results.append(
                SliceScore(
                    column=column,
                    value=value,
                    positives=slice_rows.counts[0],
                    negatives=slice_rows.counts[1],
                    auroc=_convert_to_measure(auroc),
                    recall=_convert_to_measure(recall),
                    false_positives=_convert_to_measure(false_positives),
                    auroc_elsewhere=None if other_auroc is None else other_auroc.value,
                    fault=fault,
                )
            )
    return results


def slice_by_length(lengths: NDArray[np.int64]) -> dict[str, Mask]:
    """Return a row mask for each quartile of ``lengths``, keyed by its range of token counts."""
    quartiles = np.unique(np.quantile(lengths, [0.25, 0.5, 0.75])).searchsorted(lengths)
    masks = [quartiles == quartile for quartile in np.unique(quartiles)]
    return {f"{lengths[rows].min():,} to {lengths[rows].max():,}": rows for rows in masks}
