"""Report the published geometries that ``explain`` finds with default settings, and the time that geometry adds.

Usage: geometry_real.py [CASE ...]
"""

import sys
import time
from unittest.mock import patch

import geometry_cases as cases
from common import DATA, check_available

import shapeprobe as sp

#: Each case's concept, and any further keywords.
CASES = {
    "numbers": ("number", {}),
    "years": ("year", {}),
    "positions": ("position", {}),
    "decades": ("decade", {}),
    "weekdays": ("weekday", {"group": "prompt"}),
    "months": ("month", {"group": "prompt"}),
    "hue": ("hue", {}),
    "hue from 137": ("hue", {}),
    "gratings": ("angle", {}),
    "pitch": ("pitch", {}),
    "beliefs": ("p0", {}),
    "living_things": ("kind", {}),
}


def load_case(name):
    sites, labels = getattr(cases, f"load_{name.split()[0]}")()
    return sites, (labels + 137) % 360 if name == "hue from 137" else labels


def time_job(job):
    started = time.process_time()
    return job(), time.process_time() - started


def main(*names):
    for name, (concept, keywords) in CASES.items():
        if (names and name not in names) or (name == "living_things" and not check_available(DATA / "hierarchy")):
            continue
        sites, labels = load_case(name)

        def explain(sites=sites, labels=labels, concept=concept, keywords=keywords):
            return sp.explain(sites, labels, concepts=concept, n_jobs=1, **keywords)

        findings = explain()
        total_seconds = time_job(explain)[1]
        with patch("shapeprobe.probing.explain.attach_geometries", lambda site, findings: (findings, None)):
            baseline_seconds = time_job(explain)[1]
        print(
            f"== {name}: {total_seconds:.2f} CPU seconds, {baseline_seconds:.2f} without geometry"
            f" (+{total_seconds / baseline_seconds - 1:.0%})"
        )
        for finding in findings:
            print(f"{finding.site}: {finding.shape};", finding.geometry.sentence if finding.geometry else "no geometry")


if __name__ == "__main__":
    main(*sys.argv[1:])
