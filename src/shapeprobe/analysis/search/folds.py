"""The per-fold samples that a search receives for one site."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shapeprobe.shapes.sample import SiteSample


@dataclass(frozen=True, eq=False)
class FoldSamples:
    """Each fold's training and validation rows, built lazily.

    The first ``scored`` folds have test rows, which are not accessible here. The others, up to ``count``, only add
    validation rows when the verdict is uncertain.
    """

    sample: Callable[[int], SiteSample]
    scored: int
    count: int

    @property
    def samples(self) -> list[SiteSample]:
        """The samples of the scored folds."""
        return [self.sample(fold) for fold in range(self.scored)]

    def select_fold(self, fold: int) -> "FoldSamples":
        return FoldSamples(lambda _: self.sample(fold), 1, 1)

    def fit_mlps(self, subjects: Sequence[list[str]]) -> None:
        """Fit the MLPs of ``subjects``. Standalone concepts train in a batch; a family shares one hidden layer."""
        for sample in self.samples:
            sample.get_mlp_probes(members[0] for members in subjects if len(members) == 1)
            for family in (members for members in subjects if len(members) > 1):
                sample.get_mlp_probes(family, shared=True)
