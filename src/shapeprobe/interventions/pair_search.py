"""Fitting one direction for every site and slot of minimal pairs jointly, and scoring them by interchange."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

from shapeprobe.core.numerics import Random
from shapeprobe.interventions.alignment import compute_gradient
from shapeprobe.interventions.tokenised_pairs import TokenisedPairs, swap_members
from shapeprobe.runtime.branches import TreePatcher

DEFAULT_STEP_COUNT, PAIRS_PER_STEP = 16, 3
#: The tangent of the first step's rotation angle. The step size then decays.
_INITIAL_STEP_SIZE = 0.6
_MOMENTUM = 0.5
_SCORING_BATCH_SIZE = 10


def compute_mean_difference(x: Tensor) -> Tensor:
    """Return unit mean differences, ``[slots, width]``. ``x`` stacks the first members, then the second members."""
    first, second = x.chunk(2)
    return normalize((second - first).mean(0), dim=-1)


def fit_probe_direction(x: Tensor) -> Tensor:
    """Fit a logistic probe for each slot. ``x`` is not standardised, since patches use the raw coordinates."""
    from sklearn.linear_model import LogisticRegression

    labels = torch.arange(len(x)) >= len(x) // 2
    weights = [LogisticRegression(max_iter=1000).fit(rows.cpu(), labels).coef_[0] for rows in (x - x.mean(0)).unbind(1)]
    return normalize(torch.stack([torch.from_numpy(row) for row in weights]).to(x), dim=-1)


def _compute_interchange(differences: Tensor, directions: Tensor) -> Tensor:
    """Project ``differences`` onto ``directions``, ``[kinds, slots, width]``, as ``[rows, kinds × slots, width]``."""
    return ((differences[:, None] * directions).sum(-1, keepdim=True) * directions).flatten(1, 2)


@dataclass(frozen=True, eq=False)
class PairSearch:
    """Use inside ``pairs.runner.freeze_weights()``. ``answers`` holds token ids, ``[rows, answer sets]``."""

    pairs: TokenisedPairs
    patcher: TreePatcher
    answers: Tensor

    def read_activations(self, pair_indices: Tensor) -> dict[str, Tensor]:
        rows = self.pairs.get_member_rows(pair_indices)
        return self.patcher.select_prompts(rows.tolist()).read_values(self.pairs.positions[rows])

    def _get_answer_tokens(self, rows: Tensor) -> Tensor:
        return torch.stack([self.answers[rows], swap_members(self.answers[rows])], 2).flatten(1)

    def fit(
        self,
        train: Tensor,
        values: Mapping[str, Tensor],
        steps: int,
        random: Random,
        advance: Callable[[int], None],
    ) -> dict[str, Tensor]:
        """Fit each site's ``[sets, slots, width]`` directions by gradient descent on the two answers' log loss.

        Descent starts from the difference of means and rotates by scheduled angles, so it is invariant to scale.
        """
        set_count, slot_count = self.answers.shape[1], len(self.pairs.slots)
        estimates = {site: compute_mean_difference(x).expand(set_count, -1, -1) for site, x in values.items()}
        velocity = {site: torch.zeros_like(start) for site, start in estimates.items()}
        epoch_count = -(-steps * PAIRS_PER_STEP // len(train))
        order = torch.cat([random.permutation(len(train)).cpu() for _ in range(epoch_count)])
        for step, members in enumerate(order.split(PAIRS_PER_STEP)[:steps]):
            members = members.unique()
            rows = self.pairs.get_member_rows(train[members])
            positions = self.pairs.positions[rows].repeat(1, set_count)
            patches = self.patcher.select_prompts(rows.tolist()).prepare_patches(positions)
            for site, x in values.items():
                x = x[torch.cat([members, members + len(train)])]
                with torch.enable_grad():
                    directions = estimates[site].clone().requires_grad_()
                    change = _compute_interchange(swap_members(x) - x, directions)
                    logits = patches.compute_logits(site, change, self._get_answer_tokens(rows))
                    logits = logits.view(len(rows), set_count, slot_count, set_count, 2)
                    odds = logits.diff(dim=-1).diagonal(dim1=1, dim2=3)
                    gradient = compute_gradient(softplus(-odds).sum(), directions)
                gradient = gradient - estimates[site] * (gradient * estimates[site]).sum(-1, keepdim=True)
                velocity[site] = _MOMENTUM * velocity[site] - normalize(gradient, dim=-1, eps=1e-30)
                step_size = _INITIAL_STEP_SIZE * (1 - step / steps) / (1 + step) ** 0.5
                estimates[site] = normalize(estimates[site] + step_size * velocity[site], dim=-1)
            advance(1)
        return estimates

    def compute_log_odds(
        self, test: Tensor, directions: Mapping[str, Tensor], advance: Callable[[int], None], *, add_full: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the log odds of the paired prompt's answer against the prompt's own, unpatched and patched.

        The unpatched odds are ``[rows, sets]``. After an interchange along a site's ``[kinds, slots, width]``
        directions they are ``[rows, kinds, slots, sets]``. ``add_full`` appends the full patch as the last kind.
        """
        slot_count, kind_count = len(self.pairs.slots), len(next(iter(directions.values()))) + add_full
        baseline, patched, order = [], {site: list[Tensor]() for site in directions}, []
        for pair_indices in torch.arange(len(test)).split(_SCORING_BATCH_SIZE):
            rows = self.pairs.get_member_rows(test[pair_indices])
            prompts, positions = self.patcher.select_prompts(rows.tolist()), self.pairs.positions[rows]
            patches, tokens = prompts.prepare_patches(positions.repeat(1, kind_count)), self._get_answer_tokens(rows)
            for site, x in prompts.read_values(positions).items():
                differences = swap_members(x) - x
                change = torch.cat([_compute_interchange(differences, directions[site]), *[differences] * add_full], 1)
                logits = patches.compute_logits(site, change, tokens)
                patched[site].append(logits.view(len(rows), kind_count, slot_count, -1, 2))
            logits = prompts.prepare_patches(positions[:, -1:]).compute_logits(
                site, torch.zeros_like(x[:, -1:]), tokens
            )
            baseline.append(logits.view(len(rows), -1, 2))
            order.append(torch.cat([pair_indices, pair_indices + len(test)]))
            advance(len(pair_indices))

        def collect_log_odds(parts: list[Tensor]) -> Tensor:
            return torch.cat(parts)[torch.cat(order).argsort()].diff(dim=-1)[..., 0]

        return collect_log_odds(baseline), {site: collect_log_odds(parts) for site, parts in patched.items()}
