"""Benchmark LinearProbe against scikit-learn on a grid of rows, widths and concepts."""

import argparse
import time
import warnings
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import fmean

import numpy as np
from scipy.fft import dct
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.preprocessing import StandardScaler

import shapeprobe as sp

ROWS, WIDTHS, CONCEPTS = (300, 1000, 3000, 20_000, 100_000), (64, 768, 4096, 8192), (1, 8, 500)
TEST_ROWS = 10_000
TARGETS = {"fixed": 2, "tuned": 10}
# The largest cells that are run, in rows × width. LogisticRegressionCV makes fifty fits for each concept.
MAX_ELEMENTS = {"fixed": 420_000_000, "tuned": 80_000_000}
MAX_ELEMENTS_FOR_500 = {"fixed": 25_000_000, "tuned": 8_200_000}
# The peer fits concepts one after another until it has used this long, and its time is then scaled up.
PEER_SECONDS = 1.0


@dataclass(frozen=True)
class GridResult:
    job: str
    rows: int
    width: int
    concepts: int
    seconds: float
    peer_seconds: float
    fitted: int
    accuracy: float
    peer_accuracy: float

    @property
    def ratio(self):
        return self.peer_seconds / self.seconds

    @property
    def accuracy_gain(self):
        return 100 * (self.accuracy - self.peer_accuracy)

    def __str__(self):
        scaled = f"; peer timed on {self.fitted} and scaled" * (self.fitted < self.concepts)
        slow, worse = self.ratio < TARGETS[self.job], self.accuracy_gain < -0.5
        return (
            f"{self.job}, {self.rows:,} × {self.width:,} × {self.concepts}: {self.seconds:.4f} s; "
            f"peer {self.peer_seconds:.4f} s; {self.ratio:.1f}×; "
            f"accuracy {self.accuracy:.4f} against {self.peer_accuracy:.4f}{scaled}"
            f"{'; TOO SLOW' * slow}{'; LESS ACCURATE' * worse}"
        )


def make_activations(rows, width, decay):
    """Return rows with variance ``rank ** -decay``, three outlier features and offsets, and noisy linear labels."""
    rng = np.random.default_rng(0)
    latent = rng.standard_normal((rows, width), np.float32)
    latent *= rng.permutation(np.arange(1, width + 1, dtype=np.float32)) ** (-decay / 2)
    scores = latent @ rng.standard_normal((width, max(CONCEPTS)), np.float32)
    labels = scores / scores.std(0) + 0.3 * rng.standard_normal(scores.shape, np.float32) > 0
    x = dct(latent, norm="ortho", overwrite_x=True)
    x[:, :3] *= 50
    x += x[:1000].std(0) * rng.standard_normal(width, np.float32)
    return x, labels.astype(np.int8)


def measure_min_time(job, clock):
    """Return the minimum time of up to five calls of ``job``, and its result."""
    times = []
    while len(times) < 5 and sum(times) < 0.3:
        started = clock()
        result = job()
        times.append(clock() - started)
    return min(times), result


def measure_cells(job, x, y, x_test, y_test, counts, clock):
    peer = LogisticRegression if job == "fixed" else partial(LogisticRegressionCV, scoring="accuracy")
    scaler = StandardScaler()
    scaling, standardised = measure_min_time(lambda: scaler.fit_transform(x), clock)
    standardised_test, times, accuracies = scaler.transform(x_test), [], []
    while len(times) < min(8, max(counts)) and sum(times) < PEER_SECONDS:
        seconds, fit = measure_min_time(lambda: peer(max_iter=1000).fit(standardised, y[:, len(times)]), clock)
        accuracies.append(fit.score(standardised_test, y_test[:, len(times)]))
        times.append(seconds)
    for count in counts:
        labels, fitted = y[:, :count].copy(), min(count, len(times))
        seconds, probe = measure_min_time(
            lambda y=labels: sp.LinearProbe(C=1.0 if job == "fixed" else None).fit(x, y), clock
        )
        predictions = x_test @ probe.coef_[:fitted].T.astype(np.float32) + probe.intercept_[:fitted] > 0
        accuracy = (predictions == y_test[:, :fitted]).mean()
        peer_seconds = scaling + fmean(times[:fitted]) * count
        yield GridResult(
            job, *x.shape, count, seconds, peer_seconds, fitted, float(accuracy), fmean(accuracies[:fitted])
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS)
    parser.add_argument("--decay", type=float, default=1.0, help="0 gives uncorrelated units, the peer's best case")
    parser.add_argument("--every-cell", action="store_true", help="also the largest: very slow, and over 16 GB")
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    warnings.simplefilter("ignore")

    def select_concept_counts(job, values):
        limits = {count: (MAX_ELEMENTS_FOR_500 if count > 8 else MAX_ELEMENTS)[job] for count in CONCEPTS}
        return [count for count, limit in limits.items() if options.every_cell or values <= limit]

    # Imports and first calls are not timed.
    x, y = make_activations(600, 64, options.decay)
    for job in TARGETS:
        list(measure_cells(job, x[:300], y[:300], x[300:], y[300:], [1], clock))

    print("job, rows × width × concepts", flush=True)
    results, skipped = [], []
    for width in options.widths:
        max_rows = max((rows for rows in options.rows if select_concept_counts("fixed", rows * width)), default=0)
        x, y = make_activations(max_rows + TEST_ROWS, width, options.decay)
        for rows, job in product(options.rows, TARGETS):
            concept_counts = select_concept_counts(job, rows * width)
            if missing := [str(count) for count in CONCEPTS if count not in concept_counts]:
                skipped.append(f"{job}, {rows:,} × {width:,} × {', '.join(missing)}")
            for cell in (
                measure_cells(job, x[:rows], y[:rows], x[max_rows:], y[max_rows:], concept_counts, clock)
                if concept_counts
                else ()
            ):
                results.append(cell)
                print(cell, flush=True)

    print("\nNot run, for time (see --every-cell), and not extrapolated:", *skipped or ["none"], sep="\n  ")
    for job, target in TARGETS.items():
        if ranked := sorted((cell for cell in results if cell.job == job), key=lambda cell: cell.ratio):
            fast_count, accurate_count = (
                sum(c.ratio >= target for c in ranked),
                sum(c.accuracy_gain >= -0.5 for c in ranked),
            )
            print(
                f"\n{job}: of {len(ranked)} cells, {fast_count} reach {target}× and {accurate_count} lose under half a"
                " point"
            )
            print(
                f"  worst: {ranked[0]}\n  best: {ranked[-1]}\n  least accurate:"
                f" {min(ranked, key=lambda c: c.accuracy_gain)}"
            )


if __name__ == "__main__":
    main()
