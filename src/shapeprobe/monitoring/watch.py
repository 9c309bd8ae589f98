"""Scoring each row of a batch while the user's own ``generate`` call runs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import partial, wraps
from typing import Any, NoReturn, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from shapeprobe.core.errors import InputError
from shapeprobe.data.chats import Transcript, parse_transcript
from shapeprobe.monitoring.watch_prompts import WatchedPrompts
from shapeprobe.monitoring.watch_run import WatchRun, WatchSettings
from shapeprobe.runtime.generation.watch_registry import watch_counts
from shapeprobe.runtime.hooks import StopForward, install_hooks
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.network import Network
from shapeprobe.runtime.text.detokenizer import Detokenizer
from shapeprobe.runtime.text.replies import append_reply
from shapeprobe.runtime.wrappers import is_library_instance

__all__ = ["Watch", "WatchSettings"]

#: Under these settings a row does not grow from its ``input_ids`` by one token a step.
_UNSUPPORTED_SETTINGS = (
    "assistant_model",
    "assistant_early_exit",
    "custom_generate",
    "inputs_embeds",
    "prompt_lookup_num_tokens",
    "token_healing",
    "use_mtp",
)
#: These pack all requests into one sequence, in a background thread, and take no stopping criteria.
_CONTINUOUS_BATCHING_METHODS = ("generate_batch", "init_continuous_batching")


class Watch:
    """A context manager, returned by ``Monitor.watch``, that scores the model's ``generate`` calls as they run.

    The attributes describe the latest call, with an entry for each row of its batch.

    Parameters
    ----------
    network, reading, prompts, on_step
        Set by ``Monitor.watch``: the model, the scorer and thresholds, the prompts, and a callback for each step.

    Attributes
    ----------
    scores : array
        The running score; NaN until the row has a token that the monitor reads.
    history : array
        ``steps × rows``: the scores after the prompt, and after each generated token.
    stopped : array of bool
        Whether the monitor ended the row.
    flagged : array of bool
        Whether the row was stopped, or its score is above the threshold.
    transcripts : list of Transcript
        Each row's prompt with its reply and the generated token ids, for which ``Monitor.score`` gives ``scores``.
        It needs ``prompts``.

    Examples
    --------
    >>> with monitor.watch(model, stop=True) as watch:  # doctest: +SKIP
    ...     model.generate(**batch, max_new_tokens=200)
    >>> watch.scores, watch.stopped  # doctest: +SKIP
    """

    def __init__(
        self,
        network: Network,
        reading: WatchSettings,
        prompts: ModelInputs | None,
        on_step: Callable[["Watch"], None] | None,
    ) -> None:
        self._network, self._settings, self._on_step = network, reading, on_step
        self._prompts = None if prompts is None else WatchedPrompts(prompts, network.tokenizer)
        self._run: WatchRun | None = None
        self._patches = ExitStack()

    @property
    def scores(self) -> NDArray[np.float64]:
        return np.empty(0) if self._run is None else self._run.stream.scores.copy()

    @property
    def history(self) -> NDArray[np.float64]:
        return np.empty((0, 0)) if self._run is None else np.array(self._run.history)

    @property
    def stopped(self) -> NDArray[np.bool_]:
        return np.empty(0, bool) if self._run is None else self._run.stopped.copy()

    @property
    def flagged(self) -> NDArray[np.bool_]:
        return self.stopped | (self.scores > self._settings.threshold)

    @property
    def transcripts(self) -> list[Transcript]:
        if self._prompts is None:
            raise InputError("watch.transcripts needs the chats; pass them to Monitor.watch as prompts=")
        transcripts = []
        for row, prompt_ids in enumerate([] if self._run is None else self._run.prompt_ids):
            prompt = parse_transcript(self._prompts.find_prompt(prompt_ids, row)[0])
            transcripts.append(append_reply(prompt, prompt_ids, self._run.reply_ids[row], self._network.tokenizer))  # type: ignore[union-attr]
        return transcripts

    def __enter__(self) -> Self:
        module = self._network.module
        self._patches.enter_context(_wrap_method(module, "generate", self._generate))
        for name in filter(partial(hasattr, module), _CONTINUOUS_BATCHING_METHODS):
            self._patches.enter_context(_wrap_method(module, name, _refuse_continuous_batching))
        watch_counts[id(module)] += 1
        return self

    def __exit__(self, *exception_info: object) -> None:
        watch_counts[id(self._network.module)] -= 1
        self._patches.close()

    def _generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        from transformers import StoppingCriteriaList

        module: Any = self._network.module
        if len(args) > 3:
            raise InputError(
                f"inside watch, generate takes at most 3 positional arguments, not {len(args)}; use keywords"
            )
        kwargs = dict(zip(("inputs", "generation_config", "logits_processor"), args, strict=False)) | kwargs
        self._run = run = self._start_run(kwargs)

        def score_step(token_ids: Tensor, *_: Any, **__: Any) -> Tensor:
            run.score_tokens(token_ids[:, :-1], may_stop=True)
            run.record_tokens(token_ids[:, -1])
            if self._on_step:
                self._on_step(self)
            return torch.from_numpy(run.stopped).to(token_ids.device)

        criteria = kwargs.get("stopping_criteria") or ()
        # The caller may hold the cache, and so may another watch, whose step is among the criteria.
        is_cache_shared = bool(criteria) or any(
            is_library_instance(value, "transformers", "Cache") for value in kwargs.values()
        )
        kwargs["stopping_criteria"] = StoppingCriteriaList([*criteria, score_step])
        try:
            with self._collect_decoding_passes(run):
                output = generate(**kwargs)
            self._score_last_token(module, run, output, is_cache_shared)
        finally:
            run.cache_arguments = {}
        return output

    def _start_run(self, kwargs: dict[str, Any]) -> WatchRun:
        """Validate the ``kwargs`` of a ``generate`` call, and create its ``WatchRun``."""
        module: Any = self._network.module
        configs = (kwargs.get("generation_config"), module.generation_config)

        def get_setting(name: str) -> Any:
            values = (kwargs.get(name), *(getattr(config, name, None) for config in configs))
            return next((value for value in values if value is not None), None)

        def get_token_ids(name: str) -> list[int]:
            return [] if (ids := get_setting(name)) is None else torch.as_tensor(ids).flatten().tolist()

        settings = {name: get_setting(name) for name in _UNSUPPORTED_SETTINGS}
        if unsupported := [name for name, value in settings.items() if value is not None and value is not False]:
            raise InputError(f"watch does not support generate with {unsupported[0]}")
        if get_setting("cache_implementation") == "paged":
            _refuse_continuous_batching()
        prompt = kwargs.get("inputs", kwargs.get("input_ids"))
        if prompt is None or (get_setting("num_beams") or 1) > 1:
            raise InputError("watch supports only greedy search or sampling from input_ids, with num_beams=1")
        if self._settings.stop_threshold is not None and get_setting("eos_token_id") is None:
            raise InputError("stop=True requires an eos_token_id, without which generate does not pad a stopped row")
        if any(
            is_library_instance(value, "transformers", "Cache") and value.get_seq_length() for value in kwargs.values()
        ):
            raise InputError("watch must score every token, so the cache that is passed to generate must be empty")
        mask = torch.ones_like(prompt) if kwargs.get("attention_mask") is None else kwargs["attention_mask"]
        mask = mask.repeat_interleave(get_setting("num_return_sequences") or 1, 0)
        # Only padding reveals that another criterion ended a row. Without one, a padding token is the model's own.
        has_criteria = kwargs.get("stopping_criteria") or get_setting("stop_strings") or watch_counts[id(module)] > 1
        stop_ids, skipped_ids = get_token_ids("eos_token_id"), get_token_ids("pad_token_id") if has_criteria else []
        return WatchRun(
            self._settings, self._prompts, Detokenizer(self._network.tokenizer), mask, stop_ids, skipped_ids
        )

    @contextmanager
    def _collect_decoding_passes(self, run: WatchRun) -> Iterator[None]:
        """Read the site only in the forward passes whose inputs ``generate`` prepared.

        Logits processors and callbacks may run the model too, as ``guidance_scale`` does on the negative prompt.
        """
        module, is_prepared, is_decoding_pass = self._network.module, False, False

        def prepare_inputs(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_prepared
            is_prepared = True
            run.record_inputs(kwargs)
            return original(*args, **kwargs)

        def start_pass(*_: Any) -> None:
            nonlocal is_prepared, is_decoding_pass
            is_prepared, is_decoding_pass = False, is_prepared

        def collect_values(tensor: Tensor) -> None:
            if is_decoding_pass:
                run.collect_values(tensor)

        with (
            _wrap_method(module, "prepare_inputs_for_generation", prepare_inputs),
            module.register_forward_pre_hook(start_pass),
            install_hooks(module, [(self._settings.hook_point, collect_values)]),
        ):
            yield

    def _score_last_token(self, module: Any, run: WatchRun, output: Any, is_cache_shared: bool) -> None:
        """Score the last generated token, which ``generate`` never feeds back, with a forward pass up to the site."""
        ids = output if isinstance(output, Tensor) else output.sequences
        if not run.is_active.any() or ids.shape[1] <= run.scored_length:
            return
        # A cache that the caller holds must not grow.
        is_cache_shared |= not isinstance(output, Tensor)
        cache_arguments = deepcopy(run.cache_arguments) if is_cache_shared else run.cache_arguments
        mask = torch.nn.functional.pad(run.mask, (0, ids.shape[1] - run.mask.shape[1]), value=1).to(ids.device)

        def collect_values(tensor: Tensor) -> None:
            run.collect_values(tensor)
            raise StopForward

        settings: dict[str, Any] = {"max_new_tokens": 1, "num_beams": 1, "num_return_sequences": 1, "pad_token_id": 0}
        settings |= {"cache_implementation": None, "prefill_chunk_size": None, "stop_strings": None}
        # The class's own method, so that no other watch takes this for a new call.
        with suppress(StopForward), install_hooks(module, [(self._settings.hook_point, collect_values)]):
            type(module).generate(module, ids, attention_mask=mask, **settings, **cache_arguments)
        run.score_tokens(ids, may_stop=False)


def _refuse_continuous_batching(*_: Any, **__: Any) -> NoReturn:
    raise InputError(
        "watch does not support continuous batching (generate_batch, or cache_implementation='paged');"
        " call generate on a padded batch, or score the finished responses with monitor.score"
    )


@contextmanager
def _wrap_method(module: nn.Module, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Replace a method of this instance by ``wrapper``, which gets the original as its first argument."""
    original, instance_attribute = getattr(module, name), vars(module).get(name)
    setattr(module, name, wraps(original)(partial(wrapper, original)))
    try:
        yield
    finally:
        delattr(module, name)
        if instance_attribute is not None:
            setattr(module, name, instance_attribute)
