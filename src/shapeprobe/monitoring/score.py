"""Building the score tables of the ``score`` command, per input or per token."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shapeprobe.analysis.provenance import check_provenance
from shapeprobe.analysis.reader import Reader
from shapeprobe.core.errors import InputError
from shapeprobe.data.store.activations import Activations
from shapeprobe.monitoring.monitor import Monitor
from shapeprobe.runtime.capture import capture
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.model import Model
from shapeprobe.runtime.token_table import build_token_table
from shapeprobe.solvers.thresholds import normalise_class_name


@dataclass(frozen=True, eq=False)
class ScoringJob:
    """A monitor or reader with its scoring options. Construction raises ``InputError`` for unsupported options."""

    fitted: Monitor | Reader
    false_positive_rate: float | None
    positive: str | None
    by_token: bool

    def __post_init__(self) -> None:
        fitted, rate = self.fitted, self.false_positive_rate
        if (
            self.by_token
            and rate is not None
            and (isinstance(fitted, Monitor) or fitted.source.get("pool") != "tokens")
        ):
            raise InputError(f"--fpr {rate} cannot be used with --tokens: the threshold was calibrated on whole inputs")
        if isinstance(fitted, Monitor):
            fitted.threshold(rate)
            if self.positive is not None and normalise_class_name(self.positive) != normalise_class_name(
                fitted.positive
            ):
                raise InputError(
                    f"--positive {self.positive} differs from the class that this monitor flags, {fitted.positive}"
                )
        elif rate is not None:
            fitted.threshold(rate, self.positive)

    def resolve_over(self, requested: str | None) -> str | None:
        """Return the token selection ``requested``, or by default the one that was used for fitting."""
        fitted_over = self.fitted.source.get("over")
        if fitted_over == "spans" and requested is None:
            raise InputError("the probe was fitted over a column of spans; name that column with --over")
        return requested or fitted_over

    def score_inputs(self, model: Model, inputs: ModelInputs) -> pd.DataFrame:
        fitted = self.fitted
        if isinstance(fitted, Monitor):
            if inputs.at is not None or model.head is not None:
                raise InputError("--at and --head cannot be used with a monitor")
            over, truncate = inputs.over, inputs.truncate
            if self.by_token:
                return fitted.token_scores(model, inputs.items, over=over, truncate=truncate, show_progress=True)
            return fitted.score(
                model,
                inputs.items,
                false_positive_rate=self.false_positive_rate,
                over=over,
                truncate=truncate,
                show_progress=True,
            )
        if self.by_token:
            inputs = replace(inputs, pool="tokens", at=None)
        activations = capture(model, inputs, sites=fitted.site, cache=False, show_progress=True)
        table = self.score_activations(activations)
        if not self.by_token or inputs.kind in ("tensor", "image", "ids"):
            return table
        return build_token_table(model.body, inputs, activations.tokens).join(table.drop(columns=["input", "position"]))

    def score_activations(self, activations: Activations) -> pd.DataFrame:
        fitted, rate, index = self.fitted, self.false_positive_rate, activations.tokens
        if self.by_token and (index is None or isinstance(fitted, Monitor)):
            raise InputError("--tokens requires --model and --data")
        if isinstance(fitted, Monitor):
            return fitted.score_activations(activations, false_positive_rate=rate)
        if index is None or not self.by_token:
            table = fitted.score(activations, false_positive_rate=rate, positive=self.positive)
            return table if index is None else _aggregate_by_input(fitted, table, index)
        # ``by_token`` explicitly allows a reader that was fitted on pooled rows to score single tokens.
        check_provenance(fitted.source and {**fitted.source, "pool": "tokens", "at": False}, activations, "reader")
        rows = activations.tensor(activations.select([fitted.site])[0])
        table = fitted.score(rows, false_positive_rate=rate, positive=self.positive)
        return pd.DataFrame({"input": index[:, 0], "position": index[:, 1]}).join(table)


def _aggregate_by_input(reader: Reader, tokens: pd.DataFrame, index: NDArray[np.int32]) -> pd.DataFrame:
    """Aggregate a reader's token scores by input. Template tokens count only if an input has no other tokens."""
    is_content = pd.Series(index[:, 4] >= 0)
    is_counted = (is_content | ~is_content.groupby(index[:, 0]).transform("any")).to_numpy()
    rows = tokens[is_counted].groupby(index[is_counted, 0])
    if reader.form.numeric:
        table = rows[["prediction"]].mean()
    else:
        names = [f"p({name})" for name in reader.form.classes]
        table = rows[names].mean()
        table.insert(0, "prediction", np.array(reader.form.classes)[table.to_numpy().argmax(1)])
        table[[f"highest {name}" for name in names]] = rows[names].max()
    table["tokens"] = rows.size()
    if "flagged" in tokens:
        # The rate holds for each token, so one flagged token does not flag its input.
        table["flagged_tokens"] = rows["flagged"].sum()
    return table.reset_index(drop=True)
