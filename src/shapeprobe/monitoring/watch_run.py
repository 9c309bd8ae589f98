"""The running scores of one call of ``generate``."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.monitoring.probe.scorer import SequenceScorer
from shapeprobe.monitoring.watch_prompts import WatchedPrompts, select_prompt_tokens
from shapeprobe.runtime.hooks import HookPoint
from shapeprobe.runtime.text.detokenizer import Detokenizer
from shapeprobe.runtime.text.reply_selection import ReplySelector, selects_reply_parts, selects_whole_reply
from shapeprobe.runtime.wrappers import is_library_instance


@dataclass(frozen=True, eq=False)
class WatchSettings:
    """The hook point, scorer, token selection and thresholds of a ``Watch``."""

    hook_point: HookPoint
    scorer: SequenceScorer
    over: str | None
    threshold: float
    #: For the running score, which is compared after every token. ``None`` stops no row.
    stop_threshold: float | None


class WatchRun:
    """The scoring state of one ``generate`` call.

    A generated token in ``stop_token_ids`` ends its row, and one in ``skipped_token_ids`` is not scored.
    """

    def __init__(
        self,
        settings: WatchSettings,
        prompts: WatchedPrompts | None,
        detokenizer: Detokenizer,
        mask: Tensor,
        stop_token_ids: Sequence[int],
        skipped_token_ids: Sequence[int],
    ) -> None:
        self.mask, row_count = mask, len(mask)
        self.stream, self.history = settings.scorer.pooling.create_stream(row_count), list[NDArray[np.float64]]()
        self.stopped = np.zeros(row_count, bool)
        #: Whether each row's newest token belongs to its reply.
        self.is_active = np.ones(row_count, bool)
        #: How many columns of the batch have been scored.
        self.scored_length = 0
        #: The keyword and the value of the key-value cache, if one more token can be appended to it.
        self.cache_arguments: dict[str, Any] = {}
        self.prompt_ids: list[tuple[int, ...]] = []
        self.reply_ids: list[list[int]] = [[] for _ in range(row_count)]
        self._settings, self._scorer, self._prompts = settings, settings.scorer, prompts
        self._detokenizer = detokenizer
        self._stop_token_ids, self._skipped_token_ids = stop_token_ids, skipped_token_ids
        self._has_ended = np.zeros(row_count, bool)
        self._values: list[Tensor] = []
        self._selectors: list[ReplySelector] = []

    def record_inputs(self, arguments: dict[str, Any]) -> None:
        """Take the cache and the attention mask from the arguments with which ``generate`` prepares a pass."""
        if not self.scored_length:
            # A static cache has no capacity for one more token, so the whole row is then run again.
            self.cache_arguments = {
                name: value
                for name, value in arguments.items()
                if is_library_instance(value, "transformers", "DynamicCache")
            }
            # Given no mask, generate infers one from the padding.
            if isinstance(mask := arguments.get("attention_mask"), Tensor) and mask.shape == self.mask.shape:
                self.mask = mask

    def collect_values(self, tensor: Tensor) -> None:
        if tensor.device != self._scorer.direction.device:
            self._scorer = self._scorer.to(tensor.device)
        self._values.append(
            self._scorer.project_tokens(self._settings.hook_point.view_as_grid(tensor, len(self.stopped)))
        )

    def score_tokens(self, token_ids: Tensor, may_stop: bool) -> None:
        """Update the scores, now that the model has read all of ``token_ids``."""
        count = token_ids.shape[1] - self.scored_length
        if sum(values.shape[1] for values in self._values) < count:
            raise InputError("the monitored site was not computed for every token; generate without compilation")
        values = np.concatenate([part.cpu().numpy() for part in self._values], 1)[:, -count:]
        is_read = self._select_newest_tokens() if self.scored_length else self._select_prompt_tokens(token_ids)
        if not np.isfinite(values[is_read]).all():
            raise InputError("the monitored site contains NaN or inf; a half-precision model may need float32")
        self.stream.add_tokens(values, is_read)
        self.scored_length, self._values = token_ids.shape[1], []
        self.history.append(self.stream.scores.copy())
        self._has_ended |= self.stopped
        if may_stop and (threshold := self._settings.stop_threshold) is not None:
            is_past_warm_up = self.stream.counts >= self._scorer.pooling.warm_up
            self.stopped |= is_past_warm_up & is_read.any(1) & (self.stream.scores > threshold)

    def record_tokens(self, tokens: Tensor) -> None:
        """Record each row's newest token, which the model has not read yet."""
        newest = tokens.cpu().numpy()
        self._has_ended |= np.isin(newest, self._stop_token_ids)
        self.is_active = ~self._has_ended & ~np.isin(newest, self._skipped_token_ids)
        for row in np.flatnonzero(self.is_active):
            self.reply_ids[row].append(int(newest[row]))

    def _select_newest_tokens(self) -> NDArray[np.bool_]:
        over, is_read = self._settings.over, self.is_active.copy()
        if over is not None and not selects_whole_reply(over):
            for row in np.flatnonzero(is_read):
                is_read[row] = bool(self._selectors) and self._selectors[row](self.reply_ids[row][-1])
        return is_read[:, None]

    def _select_prompt_tokens(self, token_ids: Tensor) -> NDArray[np.bool_]:
        over, is_unpadded = self._settings.over, self.mask.bool().cpu().numpy()
        rows = zip(token_ids.cpu().numpy(), is_unpadded, strict=True)
        self.prompt_ids = [tuple(ids[row_mask].tolist()) for ids, row_mask in rows]
        if over is None:
            return is_unpadded
        is_read = np.zeros_like(is_unpadded)
        for row, prompt_ids in enumerate(self.prompt_ids):
            prompt = None
            if self._prompts is not None:
                prompt, tokens = self._prompts.find_prompt(prompt_ids, row)
                is_read[row, is_unpadded[row]] = select_prompt_tokens(over, prompt, tokens)
            if selects_reply_parts(over) and not selects_whole_reply(over):
                self._selectors.append(ReplySelector(over, prompt_ids, self._detokenizer, prompt))
        return is_read
