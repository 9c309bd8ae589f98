"""The GPT's training objective. The only input is the moves, and no target contains a square's colour or owner.

The main target is the uniform distribution over the legal next moves. Auxiliary heads, discarded after training, add
denser targets: the discs that the last move flipped, predicted from the middle layers; and, early in training, each
player's legal moves and the number of discs that each would flip.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, layer_norm, smooth_l1_loss

from shapeprobe.studies.othello.engine import GameBatch, count_flips, unpack_bitboards
from shapeprobe.studies.othello.gpt import CONTEXT_LENGTH, TOKEN_SQUARES, OthelloGPT, tokenize_moves
from shapeprobe.studies.othello.symmetry import MOVE_AXIS, SQUARE_AXIS, AxisPermutations, build_unit_axis, tie_layer

_EITHER_PLAYERS_MOVES = np.concatenate([MOVE_AXIS, MOVE_AXIS + len(TOKEN_SQUARES)], 1)


def _build_auxiliary_head(width: int, outputs: AxisPermutations, bias: float) -> nn.Linear:
    head = nn.utils.skip_init(nn.Linear, width, outputs.shape[1])
    nn.init.zeros_(head.weight)
    nn.init.constant_(head.bias, bias)
    tie_layer(head, outputs, build_unit_axis(width))
    return head


class TrainingObjective(nn.Module):
    def __init__(self, model: OthelloGPT, extra_heads: bool = True) -> None:
        super().__init__()
        self.model, self.extra_heads = model, extra_heads
        if not extra_heads:
            return
        self.flipped = _build_auxiliary_head(model.size.width, SQUARE_AXIS, -3.0)
        self.playable = _build_auxiliary_head(model.size.width, _EITHER_PLAYERS_MOVES, -2.0)
        self.would_flip = _build_auxiliary_head(model.size.width, _EITHER_PLAYERS_MOVES, 2.0)

    def forward(self, games: GameBatch, early_weight: float) -> Tensor:
        """Return the loss on ``games``. ``early_weight`` scales the targets used only at the start of training."""
        model, device = self.model, next(self.parameters()).device

        def convert_to_tensor(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values[:, :CONTEXT_LENGTH]).to(device).float()

        has_bfloat16 = (
            torch.cuda.is_bf16_supported() if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
        )
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16):
            states = model.compute_hidden_states(tokenize_moves(games.moves).to(device))
        final_state = model.norm(states[-1])
        legal = convert_to_tensor(unpack_bitboards(games.legal)[..., TOKEN_SQUARES])
        loss = -(model.unembedding(final_state).log_softmax(-1)[..., 1:] * legal).sum(-1) / legal.sum(-1).clamp_min(1)
        if not self.extra_heads:
            return (loss * legal.any(-1)).mean()

        flipped, middle = convert_to_tensor(unpack_bitboards(games.flipped)), len(states) // 2
        for state in states[max(middle - 1, 0) : middle + 2]:
            flip_logits = self.flipped(layer_norm(state, state.shape[-1:]))
            loss = loss + 0.15 * binary_cross_entropy_with_logits(flip_logits, flipped, reduction="none").sum(-1)

        if early_weight:
            bitboards = np.stack([games.mine, games.theirs], -1)
            counts = convert_to_tensor(count_flips(bitboards, bitboards[..., ::-1])[..., TOKEN_SQUARES]).flatten(2)
            playable = counts.clamp_max(1)
            legality_loss = binary_cross_entropy_with_logits(self.playable(final_state), playable, reduction="none")
            count_loss = smooth_l1_loss(self.would_flip(final_state), counts, reduction="none") * playable
            loss = loss + early_weight * (0.25 * legality_loss + 0.15 * count_loss).sum(-1)
        return (loss * legal.any(-1)).mean()
