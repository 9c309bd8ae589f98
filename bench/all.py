"""Runs the timed jobs in order, or those named, each in its own process. A failure does not stop the others.

python bench/all.py [JOB]...
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from loky import cpu_count

JOBS = (
    "audit",
    "probes",
    "probe_grid",
    "wide_sites",
    "capture",
    "interventions",
    "causalgym",
    "attribution",
    "generation",
    "transcripts",
    "analogy",
    "monitors",
    "geometry_peer",
    "scale",
    "commands",
    "report",
    "discover",
)


def run_scripts(scripts):
    """Run each of ``scripts`` in a subprocess, and return the names of those that failed."""
    failed, run_started = [], time.perf_counter()
    for script in scripts:
        print(f"== {script.stem}", flush=True)
        started = time.perf_counter()
        status = subprocess.run([sys.executable, "-u", script], env=os.environ | {"PYTHONUTF8": "1"}).returncode
        outcome, now = f"FAILED with status {status} after" if status else "took", time.perf_counter()
        print(f"== {script.stem} {outcome} {now - started:.0f} s; {now - run_started:.0f} s so far\n", flush=True)
        if status:
            failed.append(script.stem)
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=JOBS, metavar="JOB", help=", ".join(JOBS))
    names = parser.parse_args().jobs
    if unknown := [name for name in names if name not in JOBS]:
        parser.error(f"there is no job {unknown[0]}; the jobs are {', '.join(JOBS)}")
    limits = [f"{name}={value}" for name, value in os.environ.items() if name.endswith("_NUM_THREADS")]
    print(f"{cpu_count()} cores; {', '.join(limits) or 'no limit on threads'}\n", flush=True)
    if failed := run_scripts([Path(__file__).with_name(f"{name}.py") for name in names]):
        sys.exit(f"Failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
