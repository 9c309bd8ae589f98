"""Choosing sources that differ from their row in the label and agree with it on the label's confounds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shapeprobe.analysis.confounds.candidates import ConfoundCandidate
from shapeprobe.core.numerics import Random
from shapeprobe.solvers.target import Target

# The width of the Gaussian kernel on a numeric confound, in its standard deviations.
_BANDWIDTH = 0.25
# Log weights. The other member of a minimal pair is preferred unless it differs in a confound.
_PAIRED_ROW_LOG_WEIGHT, _OTHER_CATEGORY_LOG_WEIGHT = 20.0, -60.0


@dataclass(frozen=True, eq=False)
class SourceMatching:
    """Kernel matching within one batch of rows, with a regression correction for inexact matches."""

    #: ``[rows, sources]``: the log weight with which each source is drawn.
    log_weights: Tensor
    #: What the confounds add to each row's activations, ``[rows, width]``, and to its output, ``[rows, outputs]``.
    activation_offsets: Tensor
    output_offsets: Tensor

    def draw_sources(self, random: Random) -> Tensor:
        cumulative = self.log_weights.softmax(1).cumsum(1)
        thresholds = (1 - random.uniform(len(cumulative), 1)) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, thresholds)[:, 0]


def compute_log_weights(
    target: Target, confounds: Sequence[ConfoundCandidate], rows: Tensor, paired_rows: Tensor
) -> Tensor:
    """Return ``SourceMatching.log_weights`` for the dataset rows ``rows``, whose labels are ``target``."""
    log_weights = _PAIRED_ROW_LOG_WEIGHT * (paired_rows[:, None] == torch.arange(len(rows), device=rows.device))
    for confound in confounds:
        values = confound.values[rows.cpu().numpy()]
        if confound.is_numeric:
            scaled = (values - np.nanmean(confound.values)) / (_BANDWIDTH * np.nanstd(confound.values))
            numbers = torch.from_numpy(np.nan_to_num(scaled)).to(log_weights)
            log_weights -= (numbers[:, None] - numbers).square() / 2
        codes = torch.from_numpy(np.isnan(values) if confound.is_numeric else values).to(rows.device)
        log_weights += _OTHER_CATEGORY_LOG_WEIGHT * (codes[:, None] != codes)
    return log_weights.masked_fill(~target.known | (target.values[:, None] == target.values), -torch.inf)
