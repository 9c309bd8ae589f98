"""The dose of an edit at each position of a batch that is being generated."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shapeprobe.runtime.generation.prompts import PreparedPrompt


class DoseSchedule:
    """``doses`` is ``[rows, length, 1]``, for prompts that are padded on the left as ``mask`` says."""

    def __init__(self, prompts: Sequence[PreparedPrompt], mask: Tensor, length: int, dose: float) -> None:
        padding_counts = (mask == 0).sum(1).tolist()
        is_edited = [
            ([False] * count + prompt.edited + prompt.edited[-1:] * length)[:length]
            for prompt, count in zip(prompts, padding_counts, strict=True)
        ]
        self.doses = dose * torch.tensor(is_edited, dtype=torch.float32, device=mask.device)[..., None]
        self._dose, self._next_position = dose, mask.shape[1]
        self._selectors = [prompt.create_selector and prompt.create_selector() for prompt in prompts]

    def record_tokens(self, position: int, tokens: Tensor) -> None:
        """Set the doses of new tokens whose part of the response decides whether they are edited."""
        # ``generate`` may undo a step, which is then repeated with the same tokens.
        if position == self._next_position and any(self._selectors):
            for row, (selector, token) in enumerate(zip(self._selectors, tokens.tolist(), strict=True)):
                if selector is not None:
                    self.doses[row, position] = self._dose * selector(token)
            self._next_position += 1

    def keep_rows(self, rows: list[int]) -> None:
        self.doses, self._selectors = self.doses[rows], [self._selectors[row] for row in rows]
