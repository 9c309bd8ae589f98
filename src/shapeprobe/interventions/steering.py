"""Steering a language model during generation, with a dose-response curve and a random-direction control."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from shapeprobe.core.errors import InputError
from shapeprobe.core.progress import progress
from shapeprobe.interventions.edits import Direction, Sites, check_dose, resolve_edits
from shapeprobe.interventions.figures import plot_dose_response
from shapeprobe.interventions.judges import score_texts
from shapeprobe.reporting.figure import Figure
from shapeprobe.runtime.generation.generator import ResponseGenerator, get_generative_network
from shapeprobe.runtime.generation.prompts import PositionSpec, prepare_prompts
from shapeprobe.runtime.generation.sampling import DecodingSettings
from shapeprobe.runtime.hooks import freeze_module
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.model import ModelSource, load


@dataclass(frozen=True, eq=False)
class Steering:
    """``table`` has a row for each direction, dose and prompt. Perplexity is under the unsteered model.

    ``settings`` records the decoding settings and the stop tokens that were used.
    """

    table: pd.DataFrame
    settings: Mapping[str, Any] = field(default_factory=dict)

    def curve(self) -> pd.DataFrame:
        """Return the median perplexity, and the judge's mean score and standard error, by direction and dose."""
        measures = {"perplexity": ("perplexity", "median"), "judge": ("judge", "mean"), "judge_error": ("judge", "sem")}
        available = {name: measure for name, measure in measures.items() if measure[0] in self.table}
        return self.table.groupby(["direction", "dose"], as_index=False).agg(**available)

    def figure(self) -> Figure:
        """Plot the dose-response curve."""
        return plot_dose_response(self.curve().to_dict("records"))

    def _repr_html_(self) -> str:
        return self.curve().to_html(index=False)


def steer(
    model: ModelSource,
    prompts: Any,
    site: Sites,
    direction: Direction | None = None,
    *,
    doses: Sequence[float] | None = None,
    at: PositionSpec = "all",
    over: str | Sequence[str] | None = None,
    to: Any = None,
    remove: bool = False,
    judge: Callable[[list[str]], Any] | ModelSource | None = None,
    control: bool = True,
    perplexity: bool = True,
    max_new_tokens: int = 24,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seed: int = 0,
    show_progress: bool = False,
) -> Steering:
    """Generate text while adding, removing or rewriting a concept at some sites.

    Parameters
    ----------
    model
        A causal language model: a Hub name, a directory, a module or the result of ``load``.
    prompts
        Texts or chats to continue. A chat that ends with the assistant's message continues that message.
    site
        A site, a glob or a list of them, each of which gets the whole dose of ``direction``. Or a mapping that gives
        each site or glob its own.
    direction
        A vector; a reader or a geometry fitted at one of the sites; or a function from a site's values to new ones,
        such as an eraser.
    doses
        Multiples of the change. For a reader, 1 is the step from a typical row of one class to one of the other. By
        default −2 to 2; for a removal or a function, 0 and 1.
    at
        The tokens to steer: ``all``, ``prompt``, ``last``, ``generated``, or each prompt's position or positions.
    over
        In place of ``at``, one or more roles or parts, or ``last-turn``. ``assistant`` and ``last-turn`` include the
        tokens of ``generated``: the new tokens, and the last prompt token, which predicts the first of them.
        ``reasoning`` and ``tool_call`` include the new tokens of those parts.
    to
        A class or a number to write through the reader's own shape, or along the geometry.
    remove
        Project out the direction: a vector, the rows of a matrix, or all that a reader or a geometry writes along.
    judge
        Scores the generated texts: a function, or a classifier whose last label's probability is used.
    control
        Also run every dose with a random direction of the same norm, or remove a random subspace of the same rank.
    perplexity
        Score the new text under the unedited model, which takes one more pass.
    max_new_tokens
        The maximum number of tokens to generate.
    temperature
        The sampling temperature; 0 is greedy decoding.
    top_k
        Sample only among this many of the most probable tokens. By default all.
    top_p
        Sample only among the most probable tokens that have this total probability.
    repetition_penalty
        Above 1, lowers the logits of tokens that already occur. No decoding setting is taken from the checkpoint.
    seed
        The random seed of the sampling and of the random directions.
    show_progress
        Show a progress bar on standard error.

    Returns
    -------
    Steering
        Its ``table`` has every generated text; ``curve()`` and ``figure()`` summarise it by direction and dose.

    Examples
    --------
    >>> gpt2 = sp.load("openai-community/gpt2")
    >>> good, bad = sp.capture(gpt2, ["I love it", "I hate it"], sites="block6")["block6"]  # doctest: +SKIP
    >>> sp.steer(gpt2, ["The film was"], "block6", good - bad, doses=[-2, 0, 2]).curve()  # doctest: +SKIP
    """
    settings = DecodingSettings(max_new_tokens, temperature, top_k, top_p, repetition_penalty, seed)
    network, inputs = get_generative_network(load(model)), ModelInputs.from_values(prompts)
    prepared = prepare_prompts(network, inputs, at, over, settings.max_new_tokens)
    edits = resolve_edits(network, prepared, site, direction, to, remove)
    changes = {"concept": {edit.hook_point: edit.change for edit in edits}}
    if control:
        changes["random"] = {edit.hook_point: edit.create_random_change(len(inputs), settings.seed) for edit in edits}
    if doses is None:
        doses = (0, 1) if remove or any(callable(edit.direction) for edit in edits) else (-2, -1, 0, 1, 2)
    runs = [(kind, check_dose(dose, "doses")) for kind in changes for dose in doses]
    if not runs:
        raise InputError("doses must hold at least one dose")
    generator, tables = ResponseGenerator(network, prepared, settings), dict[Any, pd.DataFrame]()
    with freeze_module(network.module), progress("Generating", len(runs), show=show_progress) as advance:
        for kind, dose in runs:
            # Both kinds of direction share the run at dose 0.
            if (key := dose and (kind, dose)) not in tables:
                responses = generator.generate(changes[kind], dose)
                texts = network.tokenizer.batch_decode(responses, skip_special_tokens=True)
                scores = generator.compute_perplexities(responses) if perplexity else float("nan")
                tables[key] = pd.DataFrame({"prompt": list(inputs.items), "text": texts, "perplexity": scores})
            advance(1)
    parts = {(kind, dose): tables[dose and (kind, dose)] for kind, dose in runs}
    table = pd.concat(parts, names=["direction", "dose"]).reset_index(["direction", "dose"]).reset_index(drop=True)
    if judge is not None:
        table["judge"] = score_texts(judge, table["text"].tolist())
    return Steering(table, generator.describe_settings())
