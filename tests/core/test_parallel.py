import os
import signal
import sys
import threading
import time
import warnings

import pytest
import torch
from conftest import RingNetwork, generate_ring_data

import shapeprobe as sp
from shapeprobe.core.parallel import may_fork, run_parallel


@pytest.fixture
def forking():
    if sys.platform != "linux":
        pytest.skip("only Linux forks")
    token = may_fork.set(True)
    yield
    may_fork.reset(token)


def test_spawned_workers_propagate_results_warnings_and_errors():
    def run_job(item):
        if item < 0:
            raise sp.InputError("negative")
        warnings.warn(f"item {item}", RuntimeWarning, stacklevel=1)
        return os.getpid(), torch.ones(4).sum() * item

    results = {}
    with pytest.warns(RuntimeWarning) as caught_warnings, pytest.raises(sp.InputError, match="negative"):
        for index, result in run_parallel(run_job, [0, 1, 2, -1], n_jobs=2, max_workers=2):
            results[index] = result
    assert len(results) >= 2 and {f"item {i}" for i in results} <= {str(entry.message) for entry in caught_warnings}
    assert all(pid != os.getpid() and total == 4 * item for item, (pid, total) in results.items())


def test_short_workload_runs_in_main_process():
    assert {pid for _, pid in run_parallel(lambda _: os.getpid(), range(5), None, 4)} == {os.getpid()}


def test_killed_worker_raises_os_error(forking):
    with pytest.raises(OSError, match="a worker was killed"):
        list(run_parallel(lambda _: os.kill(os.getpid(), signal.SIGKILL), [0, 1], 2, 2))


def test_keyboard_interrupt_does_not_wait_for_workers(forking, request):
    # A shell's background job starts with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    start_time = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        list(run_parallel(time.sleep, [600, 600], 2, 2))
    assert time.monotonic() - start_time < 60


def test_parallel_audit_matches_serial_audit(forking):
    x, labels = generate_ring_data(1600)
    previous = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        runs = [sp.audit(RingNetwork(), labels, inputs=x, concepts="outer", n_jobs=n).to_json() for n in (1, 2)]
    finally:
        torch.set_num_threads(previous)
    assert runs[0] == runs[1]
