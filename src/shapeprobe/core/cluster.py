"""Running one function over many items on an existing Ray cluster."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shapeprobe.core.errors import InputError, first_line, import_extra

_MAX_RETRIES = 5


def run_on_cluster[Item, Result](
    address: str, job: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item], *, gpu: bool | None
) -> Iterator[tuple[Item, Result]]:
    """Yield ``(item, job(shared, item))`` in completion order. If a worker dies, its item is retried.

    ``gpu`` sets whether each worker reserves a GPU; with ``None`` it does if the cluster has any.
    """
    ray = import_extra("ray", extra="ray", purpose="ray=")
    owns_connection = not ray.is_initialized()
    if owns_connection:
        try:
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"cannot reach a Ray cluster at {address}: {first_line(error)}") from error
    try:
        gpu_count = ray.cluster_resources().get("GPU", 0)
        # Ray would block indefinitely on a GPU request that the cluster cannot satisfy.
        if gpu and not gpu_count:
            raise InputError(f"the Ray cluster at {address} has no GPU; pass --device cpu")
        gpu = bool(gpu_count) if gpu is None else gpu
        # Without max_calls=0, Ray restarts a worker after each GPU task, which would reload the model.
        task = ray.remote(max_retries=_MAX_RETRIES, num_gpus=int(gpu), max_calls=0)(lambda *args: job(*args))
        shared_reference = ray.put(shared)
        # Limit the number of pending tasks to bound the memory used by their results.
        max_pending = 2 * max(1, int(ray.cluster_resources().get("GPU" if gpu else "CPU", 1)))
        queued = list(items)[::-1]
        running: dict[Any, Item] = {}
        while queued or running:
            while queued and len(running) < max_pending:
                running[task.remote(shared_reference, queued[-1])] = queued[-1]
                queued.pop()
            finished = ray.wait(list(running))[0][0]
            try:
                yield running.pop(finished), ray.get(finished)
            except InputError as error:
                raise getattr(error, "cause", error) from None
    finally:
        if owns_connection:
            ray.shutdown()
