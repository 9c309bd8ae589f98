"""Benchmark the probe solvers against scikit-learn and himalaya."""

import warnings

import numpy as np
from common import GPT2, load_sentences, print_comparison, time_call
from himalaya.ridge import RidgeCV as HimalayaRidgeCV
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, RidgeCV
from sklearn.preprocessing import StandardScaler

import shapeprobe as sp


def compare_probes(job, sites, y, train, make_probe, peer, name, columns=None):
    """With ``columns``, the peer is timed on only those concepts and its time is scaled up."""
    columns = list(range(y.shape[1])) if columns is None else columns
    times, scores = np.zeros(2), np.zeros(2)
    for x in sites:
        seconds, probe = time_call(lambda x=x: make_probe().fit(x[:train], y[:train]), repeats=2)
        scaling, scaler = time_call(lambda x=x: StandardScaler().fit(x[:train]))
        standardised = scaler.transform(x)
        peer_seconds, fits = time_call(
            lambda rows=standardised: [peer().fit(rows[:train], y[:train, k]) for k in columns]
        )
        times += seconds, scaling + peer_seconds * y.shape[1] / len(columns)
        predicted = np.stack([fit.predict(standardised[train:]) for fit in fits], 1)
        scores += [
            (predictions == y[train:, columns]).mean() / len(sites)
            for predictions in (probe.predict(x[train:])[:, columns], predicted)
        ]
    scaled = f"; peer timed on {len(columns)} of {y.shape[1]} concepts" * (len(columns) < y.shape[1])
    print_comparison(job, times[0], name, times[1], f"accuracy {scores[0]:.4f} against {scores[1]:.4f}{scaled}")


def make_correlated_data(rows, width, concepts):
    """Return features with a power-law spectrum, and noisy linear labels."""
    rng = np.random.default_rng(0)
    latent = rng.standard_normal((rows, width), np.float32)
    mixing = np.linalg.qr(rng.standard_normal((width, width)))[0] / np.arange(1, width + 1)[:, None]
    scores = latent @ rng.standard_normal((width, concepts)) / width**0.5 + 0.3 * rng.standard_normal((rows, concepts))
    return (latent @ mixing).astype(np.float32), (scores > 0).astype(int)


def main():
    warnings.simplefilter("ignore")
    table = load_sentences()[:4000]
    y = table.drop(columns="text").to_numpy()
    make_reference = lambda: LogisticRegression(max_iter=1000)  # noqa: E731
    for pool in ("last", "mean"):
        sites = list(sp.capture(GPT2, table["text"], sites=[f"block{i}" for i in (0, 2, 5, 8, 11)], pool=pool).values())
        job = f"5 GPT-2 sites ({pool}), 3,000 × 768, {y.shape[1]} concepts"
        compare_probes(
            f"{job}, C = 1", sites, y, 3000, lambda: sp.LinearProbe(C=1.0), make_reference, "LogisticRegression"
        )
    compare_probes(
        "1 site, tuned",
        sites[2:3],
        y,
        3000,
        sp.LinearProbe,
        lambda: LogisticRegressionCV(max_iter=1000, scoring="accuracy"),
        "LogisticRegressionCV",
        [0, 3, 5],
    )

    x, values, alphas = sites[2][:3000], y[:3000].astype(np.float32), sp.RidgeProbe.ALPHAS
    peers = {"RidgeCV": RidgeCV(alphas, alpha_per_target=True), "himalaya": HimalayaRidgeCV(alphas, fit_intercept=True)}
    seconds = time_call(lambda: sp.RidgeProbe().fit(x, values), repeats=3)[0]
    for name, peer in peers.items():
        print_comparison(
            "1 site, ridge, 19 penalties",
            seconds,
            name,
            time_call(lambda peer=peer: peer.fit(StandardScaler().fit_transform(x), values))[0],
        )

    x, y = make_correlated_data(24_000, 512, 64)
    compare_probes(
        "20,000 × 512 correlated, 64 concepts",
        [x],
        y,
        20_000,
        lambda: sp.LinearProbe(C=1.0),
        make_reference,
        "LogisticRegression",
        list(range(8)),
    )


if __name__ == "__main__":
    main()
