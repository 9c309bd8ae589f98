"""Mapping a function over items in single-threaded worker processes.

A search consists of thousands of small tensor operations, which scale with processes but not with threads.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextvars import ContextVar
from itertools import islice
from typing import Any

#: Enabled by the CLI, which owns its process. Forked workers start faster, but a library must not fork its caller.
may_fork = ContextVar("may_fork", default=False)

# A spawned worker must import PyTorch, so workloads shorter than this finish sooner in the main process.
_MIN_PARALLEL_SECONDS = 6.0

_job: Callable[[Any], Any]


def run_parallel[Item, Result](
    job: Callable[[Item], Result], items: Sequence[Item], n_jobs: int | None, max_workers: int
) -> Iterator[tuple[int, Result]]:
    """Yield ``(index, job(item))`` in completion order, using at most ``max_workers`` processes.

    ``n_jobs`` is the worker count; −1 means one per core. ``None`` means one per PyTorch thread, provided that the
    first item's duration justifies the startup cost.
    """
    import torch

    # Forking is safe only on Linux, and autograd refuses it on a machine with an accelerator.
    fork = may_fork.get() and sys.platform == "linux" and not torch.accelerator.is_available()
    pending, worker_count = (
        list(enumerate(items)),
        min(torch.get_num_threads() if n_jobs is None else _resolve_worker_count(n_jobs), max_workers),
    )
    if multiprocessing.current_process().daemon:
        worker_count = 1
    if n_jobs is None and not fork and worker_count > 1 and pending:
        start_time = time.perf_counter()
        yield 0, job(pending.pop(0)[1])
        worker_count = worker_count if (time.perf_counter() - start_time) * len(pending) > _MIN_PARALLEL_SECONDS else 1
    if min(worker_count, len(pending)) < 2:
        yield from ((index, job(item)) for index, item in pending)
    else:
        yield from _run_in_workers(job, pending, min(worker_count, len(pending)), fork)


def _resolve_worker_count(n_jobs: int) -> int:
    from loky import cpu_count

    return n_jobs if n_jobs > 0 else max(cpu_count() + 1 + n_jobs, 1)


def _run_in_workers[Item, Result](
    job: Callable[[Item], Result], items: list[tuple[int, Item]], worker_count: int, fork: bool
) -> Iterator[tuple[int, Result]]:
    from loky import ProcessPoolExecutor

    context = multiprocessing.get_context("fork") if fork else None
    pool = ProcessPoolExecutor(worker_count, context=context, initializer=_initialise_worker, initargs=(job,))
    pending, running = iter(items), dict[Future[bytes], int]()

    def submit_item(item: Item) -> Future[bytes]:
        # Python warns about a fork whenever BLAS or OpenMP has started its threads. A worker uses none of them.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
            return pool.submit(_run_job, item)

    try:
        # Submit at most one item per worker at a time, to bound the memory used by serialised items.
        while running := running | {submit_item(item): i for i, item in islice(pending, worker_count - len(running))}:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                result, caught_warnings = pickle.loads(future.result())
                for warning in caught_warnings:
                    warnings.warn(warning, stacklevel=2)
                yield running.pop(future), result
    except BrokenExecutor as error:
        raise OSError(
            "a worker was killed, possibly because it ran out of memory; try --jobs 1, or n_jobs=1"
        ) from error
    finally:
        pool.shutdown(kill_workers=bool(running))


def _initialise_worker(job: Callable[[Any], Any]) -> None:
    import torch

    global _job
    _job = job
    # A forked worker does not inherit the parent's OpenMP threads, and would deadlock waiting for them.
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(1)


def _run_job(item: Any) -> bytes:
    import cloudpickle

    with warnings.catch_warnings(record=True) as caught_warnings:
        result = _job(item)
    return cloudpickle.dumps((result, [entry.message for entry in caught_warnings]))
