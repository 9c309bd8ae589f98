"""Suppressing the logs, warnings and progress bars of model libraries."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def suppress_messages() -> Iterator[None]:
    """Discard log records and warnings. A warning that the caller's filters turn into an error is still raised."""
    previous_level = logging.root.manager.disable
    logging.disable(max(previous_level, logging.ERROR))
    try:
        with warnings.catch_warnings(record=True):
            yield
    finally:
        logging.disable(previous_level)


@contextmanager
def suppress_loading_output() -> Iterator[None]:
    """Discard messages and progress bars. A terminal still shows the progress of a download."""
    with suppress_messages(), ExitStack() as stack:
        from huggingface_hub import utils as hub_utils
        from transformers.utils.logging import set_tqdm_hook

        previous_hook = set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
        stack.callback(set_tqdm_hook, previous_hook)
        if not sys.stderr.isatty() and not hub_utils.are_progress_bars_disabled():
            hub_utils.disable_progress_bars()
            stack.callback(hub_utils.enable_progress_bars)
        yield
