"""Alignment search on minimal pairs at every site and slot, compared with baseline directions and controls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, cast, get_args

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.errors import InputError, format_names, unknown
from shapeprobe.core.numerics import Random, use_torch_defaults
from shapeprobe.core.progress import progress
from shapeprobe.core.text import as_list
from shapeprobe.interventions.effects import PairSampling
from shapeprobe.interventions.minimal_pairs import MinimalPairs
from shapeprobe.interventions.pair_search import (
    DEFAULT_STEP_COUNT,
    PairSearch,
    compute_mean_difference,
    fit_probe_direction,
)
from shapeprobe.interventions.tokenised_pairs import TokenisedPairs, group_linked_pairs
from shapeprobe.reporting.charts import heat_map
from shapeprobe.reporting.figure import Figure
from shapeprobe.runtime.answers import select_control_tokens
from shapeprobe.runtime.branches import TreePatcher
from shapeprobe.runtime.capture_job import choose_sites
from shapeprobe.runtime.model import ModelSource, load
from shapeprobe.runtime.token_batching import TokenLoader

Method = Literal["das", "probe", "mean", "random", "full"]
METHODS: tuple[Method, ...] = get_args(Method)

_TEST_FRACTION = 0.2


@dataclass(frozen=True, eq=False)
class PairAlignment:
    """The effect of a one-dimensional interchange on held-out pairs, at each site and slot.

    Attributes
    ----------
    table : DataFrame
        A row for each ``method``, ``site`` and ``slot``. ``effect`` is the mean change in log odds toward the paired
        prompt's answer, with its 95% interval from ``low`` to ``high``; ``interchange_accuracy`` is how often that
        answer is then preferred. With the control, ``arbitrary`` is the effect of a separate search on two arbitrary
        words, and ``selectivity`` is ``effect − arbitrary``.
    directions : dict
        The unit vector of each ``(method, site, slot)``.
    accuracy : float
        The fraction of held-out prompts on which the unpatched model prefers the correct answer.
    gap : float
        The effect of replacing the entire prompt by its paired prompt.

    Examples
    --------
    >>> alignment.scores()  # doctest: +SKIP
    >>> alignment.figure("das").save("das.svg")  # doctest: +SKIP
    """

    table: pd.DataFrame
    directions: dict[tuple[str, str, str], Tensor]
    accuracy: float
    gap: float

    def scores(self, column: str = "effect") -> dict[str, float]:
        """Return each method's CausalGym score: the maximum of ``column`` over slots, averaged over sites."""
        best = self.table.groupby(["method", "site"], sort=False)[column].max()
        return best.groupby("method", sort=False).mean().to_dict()

    def figure(self, method: str = "das") -> Figure:
        """Plot the effects of ``method`` as a heat map of sites and slots."""
        cells = self.table[self.table["method"] == method]
        if cells.empty:
            raise unknown("method", method, self.table["method"].unique())
        sites, slots = (list(cells[name].unique()) for name in ("site", "slot"))
        grid, limit = cells["effect"].to_numpy().reshape(len(sites), -1), float(self.table["effect"].abs().max())
        return heat_map(f"Change in log odds: {method}", grid.tolist(), sites, slots, (-limit, limit), ("slot", "site"))

    def _repr_html_(self) -> str:
        return self.figure(self.table["method"].iloc[0])._repr_html_()


@use_torch_defaults()
def align_pairs(
    model: ModelSource,
    pairs: MinimalPairs,
    *,
    test: Sequence[int] | None = None,
    sites: str | Sequence[str] = (),
    slots: str | Sequence[str] = (),
    methods: Method | Sequence[Method] = METHODS,
    control: bool = True,
    steps: int = DEFAULT_STEP_COUNT,
    seed: int = 0,
    show_progress: bool = False,
) -> PairAlignment:
    """Find one direction at each site and slot, and swap it between the members of held-out pairs.

    Parameters
    ----------
    model
        A causal language model: a Hub name, a directory, a module or the result of ``load``.
    pairs
        The prompts and their answers.
    test
        The indices of the pairs to hold out. By default 20%, which share no text with a training pair.
    sites
        Sites or globs. By default every block.
    slots
        The names of the slots to patch. By default all.
    methods
        ``das`` is Distributed Alignment Search; ``probe`` a logistic probe's direction; ``mean`` the difference of
        means; ``random`` a random direction; and ``full`` a patch of the whole site at that slot.
    control
        Also score each method on two arbitrary answer words, which the search may be able to control too.
    steps
        The number of optimisation steps, each on three pairs.
    seed
        The random seed of the split, the order of the pairs and the random directions.
    show_progress
        Show a progress bar on standard error.

    Returns
    -------
    PairAlignment

    Examples
    --------
    >>> nouns = ["pilot", "farmer", "doctor", "singer", "dog", "king", "guard", "clerk", "cook", "judge"]
    >>> singular, plural = ([f"The {noun}{ending} near it" for noun in nouns] for ending in ("", "s"))
    >>> pairs = sp.MinimalPairs.of(singular, plural, answers=("is", "are"))
    >>> sp.align_pairs("openai-community/gpt2", pairs, sites="block8", methods="mean").scores()  # doctest: +SKIP
    """
    method_names = list(dict.fromkeys(as_list(methods)))
    for kind, names, valid in (("method", method_names or [""], METHODS), ("slot", as_list(slots), pairs.slots)):
        if invalid := [name for name in names if name not in valid]:
            raise unknown(kind, invalid[0], valid)
    if steps < 1:
        raise InputError(f"steps must be at least 1, not {steps}")
    pairs = MinimalPairs(
        pairs.texts, pairs.answers, {name: pairs.slots[name] for name in as_list(slots) or pairs.slots}
    )
    train, test_indices = _split_pairs(pairs, test, Random(seed))
    model = load(model)
    tokenised = TokenisedPairs.from_pairs(model, pairs)
    answers, random = tokenised.answers[:, None], Random(seed, tokenised.runner.device)
    if control:
        control_tokens = select_control_tokens(2, tokenised.answers.tolist(), model.body.tokenizer)
        answers = torch.stack(
            [tokenised.answers, tokenised.answers.new_tensor(control_tokens).repeat_interleave(len(pairs))], 1
        )
    names = choose_sites(as_list(sites) or ["block*"], tokenised.runner.trace)
    longest_row = max(range(2 * len(pairs)), key=cast(TokenLoader, tokenised.runner.loader).count_tokens)
    work_count = steps * ("das" in method_names) + len(test_indices)
    with tokenised.runner.freeze_weights(), progress("Aligning pairs", work_count, show=show_progress) as advance:
        search = PairSearch(
            tokenised, TreePatcher(tokenised.runner, names, (longest_row, tokenised.positions[longest_row])), answers
        )
        values = search.read_activations(train)
        das_directions = search.fit(train, values, steps, random, advance) if "das" in method_names else {}
        site_directions = {
            site: _compute_directions(x, method_names, das_directions.get(site), random) for site, x in values.items()
        }
        stacked = {site: torch.stack([values[site][0], *kinds.values()])[1:] for site, kinds in site_directions.items()}
        baseline_odds, patched_odds = search.compute_log_odds(
            test_indices, stacked, advance, add_full="full" in method_names
        )
    kinds = [*site_directions[names[0]], "full"]
    sampling = PairSampling.from_groups(torch.arange(len(test_indices), device=baseline_odds.device).repeat(2))
    rows = []
    for method, site, (column, slot) in (
        (m, s, c) for m in method_names for s in names for c in enumerate(tokenised.slots)
    ):
        odds = patched_odds[site][:, kinds.index(method), column]
        effect = sampling.estimate_mean(odds[:, 0] - baseline_odds[:, 0])
        row = {"method": method, "site": site, "slot": slot, "effect": effect.value}
        row |= {"low": effect.low, "high": effect.high, "interchange_accuracy": float((odds[:, 0] > 0).float().mean())}
        if control:
            odds = patched_odds[site][:, kinds.index("arbitrary" if method == "das" else method), column]
            arbitrary = float((odds[:, 1] - baseline_odds[:, 1]).mean())
            row |= {"arbitrary": arbitrary, "selectivity": effect.value - arbitrary}
        rows.append(row)
    directions = {
        (method, site, slot): vector
        for site, by_method in site_directions.items()
        for method in method_names
        for slot, vector in zip(tokenised.slots, by_method.get(method, ()), strict=False)
    }
    accuracy, gap = float((baseline_odds[:, 0] < 0).float().mean()), -2 * float(baseline_odds[:, 0].mean())
    return PairAlignment(pd.DataFrame(rows), directions, accuracy, gap)


def _compute_directions(
    x: Tensor, methods: Sequence[str], das_directions: Tensor | None, random: Random
) -> dict[str, Tensor]:
    estimators = {
        "probe": fit_probe_direction,
        "mean": compute_mean_difference,
        "random": lambda x: normalize(random.normal(*x.shape[1:]), dim=-1),
    }
    fitted = {} if das_directions is None else dict(zip(("das", "arbitrary"), das_directions, strict=False))
    return fitted | {method: estimate(x) for method, estimate in estimators.items() if method in methods}


def _split_pairs(pairs: MinimalPairs, test: Sequence[int] | None, random: Random) -> tuple[Tensor, Tensor]:
    """Return the indices of the training pairs and of the test pairs."""
    indices = torch.arange(len(pairs))
    if test is None:
        groups = group_linked_pairs(pairs).unique(return_inverse=True)[1]
        sizes, order = groups.bincount(), random.permutation(int(groups.max()) + 1)
        order = order[order != sizes.argmax()]
        is_test = torch.isin(groups, order[sizes[order].cumsum(0) - sizes[order] < _TEST_FRACTION * len(pairs)])
    elif invalid := [index for index in test if isinstance(index, bool) or index not in range(len(pairs))]:
        raise InputError(f"test must hold pair indices from 0 to {len(pairs) - 1}, not {format_names(invalid[:3])}")
    else:
        is_test = torch.isin(indices, torch.tensor(list(test), dtype=torch.long))
    if is_test.all() or is_test.sum() < 2:
        hint = "; too many pairs share a text, so choose them with test=" if test is None else ""
        raise InputError(
            f"2 test pairs and 1 training pair are needed, but test has {int(is_test.sum())} of {len(pairs)}{hint}"
        )
    return indices[~is_test], indices[is_test]
