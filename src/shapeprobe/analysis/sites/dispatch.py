"""Run a job for every site, on local cores or on a Ray cluster."""

from collections.abc import Callable, Sequence
from typing import Literal

from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.analysis.sites.site import Site
from shapeprobe.core.cluster import run_on_cluster
from shapeprobe.core.parallel import run_parallel
from shapeprobe.core.progress import progress


def map_sites[T](
    dataset: Dataset,
    label: str,
    job: Callable[[Site], T],
    names: Sequence[str] | None = None,
    *,
    where: Literal["anywhere", "this machine", "this process"] = "anywhere",
) -> list[T]:
    """Return ``job``'s result for each site in ``names`` (default: all). ``where`` restricts where it may run."""
    options, names, results_by_index = dataset.options, dataset.sites if names is None else names, {}

    def run_job(data: Dataset, index: int) -> T:
        return job(Site(data, names[index]))

    with progress(label, len(names), show=options.show_progress) as advance:
        if options.ray is not None and where == "anywhere":
            results = run_on_cluster(
                options.ray, run_job, dataset, range(len(names)), gpu=dataset.device.type == "cuda"
            )
        else:
            # Workers would contend for a GPU, and their sites must fit in the memory limit together.
            is_serial = where == "this process" or dataset.device.type != "cpu"
            max_workers = (
                1 if is_serial else min((Site(dataset, name).max_concurrent_searches for name in names), default=1)
            )
            parts = [(dataset.restrict_to_site(name), index) for index, name in enumerate(names)]
            results = run_parallel(lambda part: run_job(*part), parts, options.n_jobs, max_workers)
        for index, result in results:
            results_by_index[index] = result
            advance(1)
    return [results_by_index[index] for index in range(len(names))]
