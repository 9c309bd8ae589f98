"""``Monitor``: a sequence probe with its model provenance, site and thresholds, for offline and live scoring."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypedDict
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from shapeprobe.analysis.provenance import check_provenance
from shapeprobe.core.errors import InputError, first_line
from shapeprobe.core.files import PathLike, existing
from shapeprobe.core.files.local_paths import redact_provenance
from shapeprobe.data.chats import parse_transcripts
from shapeprobe.data.store.activations import Activations
from shapeprobe.data.store.tensors import read_header, read_tensors, write_tensors
from shapeprobe.monitoring.probe.pooling import POOLING_CLASSES
from shapeprobe.monitoring.probe.scorer import Clip, SequenceScorer
from shapeprobe.monitoring.probe.sequences import Sequences
from shapeprobe.monitoring.token_scoring import compute_token_values
from shapeprobe.monitoring.watch import Watch, WatchSettings
from shapeprobe.runtime.fingerprint import compute_fingerprint, is_same_model
from shapeprobe.runtime.hooks import HookPoint
from shapeprobe.runtime.inputs import ModelInputs, Truncate
from shapeprobe.runtime.model import Model, ModelSource, load
from shapeprobe.runtime.text.turns import parse_over
from shapeprobe.runtime.token_selection import collect_token_selections, find_distinct_rows
from shapeprobe.runtime.token_table import build_token_table
from shapeprobe.runtime.wrappers import unwrap_module
from shapeprobe.solvers.thresholds import compute_conformal_rank, compute_rate_interval, interpolate_threshold

VERSION = 1
FILE_NAME = "monitor.safetensors"
_HEADER_FIELDS = ("concept", "positive", "site", "source", "reads_chats", "false_positive_rate")
#: Header keys that a file may lack. The fields' defaults apply then.
_OPTIONAL_FIELDS = ("tools", "template_arguments", "has_fixed_replies")


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Monitor:
    """Flags the conversations in which one class of a concept appears anywhere.

    Attributes
    ----------
    concept, positive : str
        The label column, and the class that is flagged.
    site : str
        The site whose activations are scored.
    over : str or None
        The tokens that are read: roles or parts joined by commas, ``last-turn``, ``spans``, or all.
    pooling : str
        A description of how token scores are pooled.
    false_positive_rate : float
        The default false-positive rate of the threshold.
    source : mapping
        The provenance of the activations that it was fitted on.
    reads_chats : bool
        Whether it was fitted on chats. A plain text is then read as one message from the user.
    scorer
        The probe and its pooling.
    negatives, peaks : Tensor
        The sorted scores of held-out harmless rows, and those rows' maximum running scores.
    fingerprint : Tensor
        The site's activations on a fixed text, which identify the model.
    tools : list or None
        The tool schemas for chats that have none of their own.
    template_arguments : mapping or None
        Variables for the chat template. A chat's own take precedence.
    has_fixed_replies : bool
        Whether it was fitted on a few replies that occur under both labels. Harmless rows then count as copies only if
        their whole inputs are equal, and otherwise if the tokens that are read are.

    Examples
    --------
    >>> monitor = sp.load_monitor("out")  # doctest: +SKIP
    >>> monitor.score(model, chats)  # doctest: +SKIP
    """

    concept: str
    positive: str
    site: str
    source: Mapping[str, Any]
    reads_chats: bool
    false_positive_rate: float
    scorer: SequenceScorer
    negatives: Tensor
    peaks: Tensor
    fingerprint: Tensor
    tools: list[Any] | None = None
    template_arguments: Mapping[str, Any] | None = None
    has_fixed_replies: bool = False
    #: The hook point and tokenizer of each module whose fingerprint has been verified.
    _verified_modules: WeakKeyDictionary[nn.Module, tuple[HookPoint, Any]] = field(
        default_factory=WeakKeyDictionary, init=False
    )

    @property
    def over(self) -> str | None:
        return self.source.get("over")

    @property
    def pooling(self) -> str:
        return str(self.scorer.pooling)

    def __repr__(self) -> str:
        return f"Monitor({self.concept} = {self.positive}, at {self.site}, by {self.pooling})"

    def threshold(self, false_positive_rate: float | None = None, *, running: bool = False) -> float:
        """Return the score that new harmless rows exceed with probability ``false_positive_rate``, on average.

        Parameters
        ----------
        false_positive_rate : float, optional
            By default the monitor's rate. Raises ``InputError`` if there are too few harmless rows for it.
        running : bool
            Return the threshold for a score that is checked after every token. It is higher for mean and attention
            pooling, whose running scores can decrease, and the same for window pooling.

        Returns
        -------
        float

        Examples
        --------
        >>> monitor.threshold(0.05)  # doctest: +SKIP
        """
        return interpolate_threshold(self.peaks if running else self.negatives, self._resolve_rate(false_positive_rate))

    def interval(self, false_positive_rate: float | None = None) -> tuple[float, float]:
        """Return a 95% interval for the threshold's true false-positive rate, assuming independent harmless rows.

        Parameters
        ----------
        false_positive_rate : float, optional
            The target false-positive rate of the threshold; by default the monitor's rate.

        Returns
        -------
        tuple of two floats

        Examples
        --------
        >>> low, high = monitor.interval(0.01)  # doctest: +SKIP
        """
        return compute_rate_interval(len(self.negatives), self._resolve_rate(false_positive_rate))

    def _resolve_rate(self, requested_rate: float | None) -> float:
        return self.false_positive_rate if requested_rate is None else requested_rate

    def score(
        self,
        model: ModelSource,
        inputs: Any,
        *,
        false_positive_rate: float | None = None,
        over: Any = None,
        truncate: Truncate | None = None,
        show_progress: bool = False,
    ) -> pd.DataFrame:
        """Score complete conversations, and flag those above the threshold.

        Parameters
        ----------
        model
            The model that it was fitted on, in any form that ``load`` accepts. Another raises ``InputError``.
        inputs : list of texts or of chats
            The conversations.
        false_positive_rate : float, optional
            The target false-positive rate of the threshold; by default the monitor's rate.
        over : optional
            Each row's spans, for a monitor that was fitted on spans.
        truncate : {"start", "end"}, optional
            Which end to truncate in an input that is too long for the model.
        show_progress : bool
            Show a progress bar on standard error.

        Returns
        -------
        DataFrame
            For each input: its ``score``, whether it is ``flagged``, and how many ``tokens`` were read. An input with
            no token to read, such as an empty reply, has a NaN score and 0 tokens, and is not flagged.
            ``attrs["unscored_count"]`` is the number of those.

        Examples
        --------
        >>> monitor.score(model, chats).sort_values("score")  # doctest: +SKIP
        """
        threshold, inputs = self.threshold(false_positive_rate), self._prepare_inputs(inputs, over, truncate)
        values, index = self._compute_values(self._load_model(model), inputs, show_progress)
        return self._build_table(values, index, len(inputs), threshold)

    def score_activations(self, acts: Any, *, false_positive_rate: float | None = None) -> pd.DataFrame:
        """Score activations that were captured with ``pool="tokens"``, from the same model, site and ``over``.

        Parameters
        ----------
        acts : Activations or path
            A row for each token.
        false_positive_rate : float, optional
            The target false-positive rate of the threshold; by default the monitor's rate.

        Returns
        -------
        DataFrame
            The ``score``, ``flagged`` and ``tokens`` columns, with a row for each input.

        Examples
        --------
        >>> tokens = sp.capture(model, chats, sites=monitor.site, pool="tokens", over=monitor.over)  # doctest: +SKIP
        >>> monitor.score_activations(tokens)  # doctest: +SKIP
        """
        threshold, acts = self.threshold(false_positive_rate), Activations.open(acts)
        check_provenance(self.source, acts, "monitor")
        sequences = Sequences.from_source(acts, self.site)
        return self._build_table(
            self.scorer.compute_token_values(sequences), np.asarray(acts.tokens), acts.inputs, threshold
        )

    def _build_table(self, values: Tensor, index: np.ndarray, input_count: int, threshold: float) -> pd.DataFrame:
        lengths, scores = np.bincount(index[:, 0], minlength=input_count), np.full(input_count, np.nan)
        if len(values):
            scores[lengths > 0] = self.scorer.pooling.compute_scores(
                values, torch.from_numpy(lengths[lengths > 0])
            ).numpy()
        table = pd.DataFrame({"score": scores, "flagged": scores > threshold, "tokens": lengths})
        table.attrs["unscored_count"] = int((lengths == 0).sum())
        return table

    def token_scores(
        self,
        model: ModelSource,
        inputs: Any,
        *,
        over: Any = None,
        truncate: Truncate | None = None,
        show_progress: bool = False,
    ) -> pd.DataFrame:
        """Return the score of each token that the monitor reads in ``inputs``.

        Parameters
        ----------
        model, inputs
            The model that the monitor was fitted on, and the texts or chats.
        over, truncate, show_progress
            Each row's spans, the end at which to truncate long inputs, and whether to show a progress bar.

        Returns
        -------
        DataFrame
            For each token that is read: its ``input``, ``position``, ``role``, text (``token``) and ``score``, and
            the ``running_score`` of the input up to that token.

        Examples
        --------
        >>> monitor.token_scores(model, chats).nlargest(10, "score")  # doctest: +SKIP
        """
        model, inputs = self._load_model(model), self._prepare_inputs(inputs, over, truncate)
        values, index = self._compute_values(model, inputs, show_progress)
        if not len(values):
            raise InputError(f"no input has a token to read with over={self.over!r}")
        rows, renumbered, lengths = np.unique(index[:, 0], return_inverse=True, return_counts=True)
        running = [
            self.scorer.pooling.compute_running_scores(row_values) for row_values in values.split(lengths.tolist())
        ]
        table = build_token_table(
            model.body, inputs.select_rows(rows.tolist()), np.column_stack([renumbered, index[:, 1:]])
        )
        return table.assign(input=rows[renumbered], score=values.numpy(), running_score=torch.cat(running).numpy())

    def recalibrated(
        self,
        model: ModelSource,
        harmless: Any,
        *,
        false_positive_rate: float | None = None,
        over: Any = None,
        truncate: Truncate | None = None,
        show_progress: bool = False,
    ) -> "Monitor":
        """Return a copy with thresholds calibrated on ``harmless``, such as a sample of production traffic.

        Parameters
        ----------
        model, false_positive_rate
            The model that the monitor was fitted on, and the copy's default false-positive rate.
        over, truncate, show_progress
            Each row's spans, the end at which to truncate long inputs, and whether to show a progress bar.
        harmless : list of texts or of chats
            Rows that should not be flagged, and that it was not fitted on. Copies of the tokens that are read count
            once, and rows with no such token do not count.

        Returns
        -------
        Monitor

        Examples
        --------
        >>> monitor.recalibrated(model, traffic).save("strict.safetensors")  # doctest: +SKIP
        """
        rate = self._resolve_rate(false_positive_rate)
        model, inputs = self._load_model(model), self._prepare_inputs(harmless, over, truncate)
        rows = find_distinct_rows(collect_token_selections(model.body, inputs), self.has_fixed_replies)
        compute_conformal_rank(len(rows), rate, "harmless rows, with copies counted once,")
        values, index = self._compute_values(model, inputs.select_rows(rows), show_progress)
        threshold_scores = compute_threshold_scores(self.scorer, values, torch.from_numpy(np.bincount(index[:, 0])))
        return replace(Monitor(**get_monitor_fields(self)), false_positive_rate=rate, **threshold_scores)

    def watch(
        self,
        model: ModelSource,
        *,
        prompts: Any = None,
        stop: bool = False,
        false_positive_rate: float | None = None,
        on_step: Callable[[Watch], None] | None = None,
    ) -> Watch:
        """Score the model's own ``generate`` calls as they run, inside a ``with`` block.

        Parameters
        ----------
        model : nn.Module or Model
            The causal language model whose ``generate`` is called. It is restored when the block exits.
        prompts : list of chats or of texts, optional
            Required by a monitor that reads one role, since token ids do not identify roles.
        stop : bool
            End a row when its running score exceeds the threshold. Other rows continue unchanged.
        false_positive_rate : float, optional
            The target false-positive rate of the threshold; by default the monitor's rate.
        on_step : callable, optional
            Called with the ``Watch`` after each step, while generation is under way.

        Returns
        -------
        Watch
            With each row's ``scores``, ``history``, ``flagged`` and ``stopped``.

        Examples
        --------
        >>> with monitor.watch(model, stop=True) as watch:  # doctest: +SKIP
        ...     model.generate(**batch)  # doctest: +SKIP
        """
        if not isinstance(model, nn.Module | Model):
            raise InputError(f"model must be the loaded model whose generate will be called, not {model!r}")
        model, by_role = self._load_model(model), self.over not in (None, "last-turn")
        if not model.body.is_causal or not hasattr(model.body.module, "generate"):
            raise InputError(f"model must be a causal language model, but {model.name} cannot generate text")
        if self.over == "spans":
            raise InputError("watch does not support over='spans', since generated text has no spans")
        if by_role and prompts is None:
            raise InputError(f"over={self.over!r} needs the role of each token; pass the chats as prompts=")
        threshold, running = (self.threshold(false_positive_rate, running=running) for running in (False, True))
        settings = WatchSettings(
            self._find_hook_point(model), self.scorer, self.over, threshold, running if stop else None
        )
        if prompts is not None and self.reads_chats:
            prompts = parse_transcripts(ModelInputs.from_values(prompts).items)
        return Watch(model.body, settings, None if prompts is None else self._prepare_inputs(prompts), on_step)

    def _prepare_inputs(self, inputs: Any, over: Any = None, truncate: Truncate | None = None) -> ModelInputs:
        """Convert ``inputs`` to ``ModelInputs`` with the monitor's ``over`` and template defaults."""
        requested = self.over if over is None else parse_over(over) or (over if isinstance(over, str) else "spans")
        if requested != self.over or (over is None and self.over == "spans"):
            raise InputError(
                f"over={requested!r} is invalid: the monitor was fitted over {self.over or 'all tokens'}"
                if requested != self.over
                else "over= must give each row's spans: the monitor was fitted over spans"
            )
        parsed = ModelInputs.from_values(inputs)
        items = parsed.items
        if parsed.kind == "text" and self.reads_chats:
            if self.over and not {"user", "last-turn", "spans"} & set(self.over.split(",")):
                raise InputError(f"this monitor was fitted over {self.over}, so its inputs must be chats, not texts")
            items = [[{"role": "user", "content": text}] for text in items]
        prepared = ModelInputs.from_values(items, "tokens", None, truncate, self.over if over is None else over)
        return prepared.with_template(self.tools, self.template_arguments)

    def _load_model(self, model: ModelSource) -> Model:
        """Load ``model``, reusing a verified module's tokenizer, which loads slower than a short generation runs."""
        cached = self._verified_modules.get(unwrap_module(model)) if isinstance(model, nn.Module) else None
        return load(model, tokenizer=cached and cached[1])

    def _find_hook_point(self, model: Model) -> HookPoint:
        """Return the site's hook point in ``model``, verifying its fingerprint on first use."""
        if (module := model.body.module) not in self._verified_modules:
            fingerprint, hook_point = compute_fingerprint(model.body, self.site)
            if not is_same_model(self.fingerprint, fingerprint):
                raise InputError(
                    f"the monitor was fitted on {self.source['name']}, and this {model.name} gives other activations"
                    f" at {self.site}"
                )
            self._verified_modules[module] = hook_point, model.body.tokenizer
        return self._verified_modules[module][0]

    def _compute_values(self, model: Model, inputs: ModelInputs, show_progress: bool) -> tuple[Tensor, np.ndarray]:
        """Return the value of each token that is read, and the index of those tokens. An input may have none."""
        self._find_hook_point(model)
        rows = np.flatnonzero([selection.is_read.any() for selection in collect_token_selections(model.body, inputs)])
        if not len(rows):
            return torch.empty(0), np.empty((0, 5), np.int32)
        values, index = compute_token_values(
            model.body, inputs.select_rows(rows.tolist()), self.site, self.scorer, show_progress
        )
        index[:, 0] = rows[index[:, 0]]
        return values, index

    def __reduce__(self) -> tuple[Any, ...]:
        # The cache of verified modules is not pickled.
        return _build_monitor, (type(self), {item.name: getattr(self, item.name) for item in fields(self) if item.init})

    def save(self, path: PathLike) -> Path:
        """Write the monitor to one ``.safetensors`` file, which contains no text from the data.

        Parameters
        ----------
        path
            The output file, ending in ``.safetensors``.

        Returns
        -------
        Path
            The path that was written.

        Examples
        --------
        >>> monitor.save("stakes.safetensors")  # doctest: +SKIP
        """
        if Path(path).suffix != ".safetensors":
            raise InputError(f"path must end in .safetensors for a monitor without a report, not {Path(path).name}")
        scorer = self.scorer
        tensors = {"direction": scorer.direction, "centre": scorer.clip.centre, "scale": scorer.clip.scale}
        tensors |= {"negatives": self.negatives, "peaks": self.peaks, "fingerprint": self.fingerprint}
        metadata = {name: getattr(self, name) for name in (*_HEADER_FIELDS, *_OPTIONAL_FIELDS)}
        metadata["source"] = redact_provenance(self.source)
        metadata |= {"pooling": {"name": scorer.pooling.name, **asdict(scorer.pooling)}}
        metadata |= {"offset": scorer.offset, "radius": scorer.clip.radius}
        write_tensors(path, tensors, {"shapeprobe": json.dumps({"version": VERSION, "monitor": metadata})})
        return Path(path)


def get_monitor_fields(monitor: Monitor) -> dict[str, Any]:
    """Return the ``Monitor`` constructor arguments of ``monitor``."""
    return {item.name: getattr(monitor, item.name) for item in fields(Monitor) if item.init}


def _build_monitor(monitor_class: type[Monitor], arguments: dict[str, Any]) -> Monitor:
    return monitor_class(**arguments)


class ThresholdScores(TypedDict):
    negatives: Tensor
    peaks: Tensor


def compute_threshold_scores(scorer: SequenceScorer, values: Tensor, lengths: Tensor) -> ThresholdScores:
    """Return a monitor's ``negatives`` and ``peaks`` from the token ``values`` of harmless rows."""
    scores = scorer.pooling.compute_scores(values, lengths)
    peaks = scores.new_tensor(
        [scorer.pooling.compute_peak(row_values) for row_values in values.split(lengths.tolist())]
    )
    return {"negatives": scores.sort().values, "peaks": peaks.maximum(scores).sort().values}


def is_monitor_path(path: PathLike) -> bool:
    """Return whether the file or directory at ``path`` contains a monitor, as opposed to a reader."""
    path = existing(path)
    if path.is_dir():
        return (path / FILE_NAME).exists()
    return path.suffix == ".safetensors" and bool(read_tensors(path)) and "monitor" in read_header(path)


def load_monitor(path: PathLike) -> Monitor:
    """Load a saved monitor. No code in the file is executed, and no model is loaded.

    Parameters
    ----------
    path
        The directory that ``monitor`` wrote, or a ``.safetensors`` file.

    Returns
    -------
    Monitor

    Examples
    --------
    >>> sp.load_monitor("out").score(model, ["A new text"])  # doctest: +SKIP
    """
    if not is_monitor_path(path):
        raise InputError(f"{path} does not contain a shapeprobe monitor")
    path = existing(path)
    path = path / FILE_NAME if path.is_dir() else path
    tensors = read_tensors(path)
    try:
        if (header := read_header(path))["version"] > VERSION:
            raise InputError(f"{path} has monitor format {header['version']}; upgrade shapeprobe to read it")
        metadata = header["monitor"]
        pooling = POOLING_CLASSES[metadata["pooling"].pop("name")](**metadata["pooling"])
        clip = Clip(tensors["centre"], tensors["scale"], metadata["radius"])
        return Monitor(
            **{name: metadata[name] for name in _HEADER_FIELDS},
            **{name: metadata[name] for name in _OPTIONAL_FIELDS if name in metadata},
            **{name: tensors[name] for name in ("negatives", "peaks", "fingerprint")},
            scorer=SequenceScorer(clip, tensors["direction"], metadata["offset"], pooling),
        )
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"the monitor in {path} is damaged: {first_line(error)}") from error
