"""Progress reporting on stderr, so that stdout contains only results."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LOG_INTERVAL_SECONDS = 10


@contextmanager
def progress(label: str, total: int, *, show: bool) -> Iterator[Callable[[int], None]]:
    """Yield ``advance(steps)``, which updates a progress bar in a terminal or notebook, or else logs periodically."""
    if not show:
        yield lambda steps: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        with Progress(console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(escape(label), total=total)
            yield lambda steps: bar.advance(task, steps)
        return
    completed, last_log_time = 0, time.monotonic()

    def advance(steps: int) -> None:
        nonlocal completed, last_log_time
        completed += steps
        if time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            print(f"{label}: {completed:,} of {total:,}", file=sys.stderr)

    print(f"{label} ({total:,})", file=sys.stderr)
    yield advance
