"""Every threshold that decides a verdict, in one frozen record that is saved with the results."""

from dataclasses import replace

from scipy.special import ndtri

from shapeprobe.core.errors import InputError
from shapeprobe.core.record import Record, record

# About 10 shapes are tested per cell; they are correlated, so they count as 5 independent tests.
_TESTS_PER_CELL = 5


def _compute_discovery_z(rate: float, cell_count: int) -> float:
    return -float(ndtri(rate / (_TESTS_PER_CELL * max(cell_count, 1))))


@record
class Policy(Record):
    """The thresholds that turn validation scores into a verdict. A z score is that of a paired test over groups.

    Parameters
    ----------
    margin : float
        The accuracy, or R², by which a reader must exceed chance or the linear probe for the gain to count.
    false_discovery_rate : float
        The probability of any false finding in a run. It is divided among the cells (Bonferroni correction).
    preference_z : float
        The z score by which a more complex shape must beat a simpler one.
    trivial_loss, trivial_share : float
        A difference in loss below either, in nats or as a fraction of the loss, never counts against a simpler
        shape. This tolerates a slightly misspecified link function.
    linear_share, gaussian_share : float
        A curved boundary is attributed to unequal class variances, and the verdict is linear, if a linear probe reaches
        ``linear_share`` of its accuracy above chance and it would lose less than ``gaussian_share`` of its gain if both
        classes were Gaussian.
    doubt_z : float
        A verdict is settled only if it is unchanged when ``discovery_z`` is lowered or raised by this amount.
    ruled_out : float
        An absent verdict is settled only if its interval rules out a score this far above the baseline.
    leak_share : float
        A finding is reported on unseen entities if they significantly reduce its score above baseline by this fraction.
    close : float
        Shapes within this much validation accuracy of the verdict are listed in ``also_fits``.
    trace_z : float
        Shapes are fitted only if a screening statistic for non-linear structure reaches this z score.
    good_enough : float
        Shapes are not fitted if a linear probe reaches this score and the MLP does not improve on it.
    layout_margin : float
        The minimum fraction of a geometry's variance that a period, a curvature term or a dimension must explain.
    association_z : float
        The z score above which a variable counts as associated with the label, and is tested as a confound.
    confound_z : float
        The z score by which a probe must beat its baseline with a variable's correlation reversed.
    determined_fraction : float
        A variable determines a numeric label if it leaves less than this fraction of its variance unexplained.
    min_retained_effect : float
        A concept is used only if this fraction of its effect remains with the model's own answer held fixed.
    min_answer_disagreement : float
        Where the probe follows the model's answer, and that differs from the label on a smaller fraction of rows than
        this, the answer counts as equal to the label and is not held fixed.
    max_confound_shift : float
        An edit that moves a confound's own probe by more standard deviations than this is no evidence of use.
    min_layout_variance : float
        A geometry is claimed only if the 95% interval of the variance that it explains lies above this fraction.
    min_serial_correlation : float
        Rows count as dependent at a lag while the label's autocorrelation, times the part of a site's that the
        label does not explain, is at least this. That lag is the gap around held-out blocks.
    cells, discovery_z
        Set by the run: its number of sites × concepts, and the resulting z score by which a reader must beat chance
        or the linear probe.

    Examples
    --------
    >>> round(sp.Policy().for_cells(40).discovery_z, 1)
    3.9
    """

    margin: float = 0.02
    false_discovery_rate: float = 0.01
    preference_z: float = 1.8
    trivial_loss: float = 0.002
    trivial_share: float = 0.04
    linear_share: float = 0.6
    gaussian_share: float = 0.3
    doubt_z: float = 1.0
    ruled_out: float = 0.06
    leak_share: float = 0.2
    close: float = 0.04
    trace_z: float = 2.6
    good_enough: float = 0.93
    layout_margin: float = 0.01
    association_z: float = 2.5
    confound_z: float = 1.645
    determined_fraction: float = 0.01
    min_retained_effect: float = 0.2
    min_answer_disagreement: float = 0.05
    max_confound_shift: float = 0.5
    min_layout_variance: float = 0.05
    min_serial_correlation: float = 0.02
    cells: int = 1
    discovery_z: float = _compute_discovery_z(0.01, 1)

    def __post_init__(self) -> None:
        if not 0 <= self.margin < 0.5:
            raise InputError(f"margin must be a fraction of accuracy in [0, 0.5), such as 0.02, not {self.margin}")
        if not 0 < self.false_discovery_rate < 1:
            raise InputError(f"false_discovery_rate must be between 0 and 1, not {self.false_discovery_rate}")

    def for_cells(self, cells: int) -> "Policy":
        """Return a copy with the multiple-testing correction for ``cells`` cells.

        Parameters
        ----------
        cells
            The run's number of sites × concepts.

        Returns
        -------
        Policy
            With a ``discovery_z`` that limits the whole run's error rate to ``false_discovery_rate``.

        Examples
        --------
        >>> sp.Policy().for_cells(400).discovery_z > sp.Policy().discovery_z
        True
        """
        return replace(self, cells=cells, discovery_z=_compute_discovery_z(self.false_discovery_rate, cells))

    def at(self, discovery_z: float, preference_z: float) -> "Policy":
        """Return a copy with other z thresholds, to test a verdict's sensitivity to them.

        Parameters
        ----------
        discovery_z, preference_z
            The new thresholds.

        Returns
        -------
        Policy

        Examples
        --------
        >>> sp.Policy().at(4.0, 2.5).preference_z
        2.5
        """
        return replace(self, discovery_z=discovery_z, preference_z=preference_z)
