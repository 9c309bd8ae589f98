import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import shapeprobe as sp
from shapeprobe.cli import options as o
from shapeprobe.core.errors import InputError
from shapeprobe.core.text import format_count


def command(
    reader: Annotated[Path, Argument(help="A saved monitor or reader, or a monitor's or audit's output directory.")],
    acts: Annotated[Path | None, Argument(help="Saved activations, instead of --model and --data.")] = None,
    site: o.ReaderSite = None,
    concept: o.ReaderConcept = None,
    model: Annotated[str | None, Option(help="The model that the reader was fitted on.")] = None,
    head: o.Head = None,
    activation: o.Activation = "relu",
    data: Annotated[list[Path] | None, Option(help="A table of new examples. Repeatable.")] = None,
    text: o.Text = None,
    pair: o.Pair = None,
    columns: o.Columns = None,
    encoding: o.Encoding = None,
    inputs: o.InputColumns = None,
    at: o.At = None,
    over: o.Over = None,
    tokens: Annotated[bool, Option("--tokens", help="A row for each token, with its text, position and role.")] = False,
    truncate: o.Truncate = None,
    false_positive_rate: Annotated[float | None, Option("--fpr", help="Flag rows at this false-positive rate.")] = None,
    positive: Annotated[str | None, Option(help="The class that --fpr flags, unless it is 1, true or yes.")] = None,
    out: Annotated[Path | None, Option(help="A CSV file to write; by default standard output.")] = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    as_json: o.Json = False,
) -> None:
    """Score new texts, chats or activations with a saved monitor or reader: one row for each input."""
    from shapeprobe.core.export import join_input_columns, to_csv
    from shapeprobe.monitoring.monitor import is_monitor_path
    from shapeprobe.monitoring.rows import read_texts_with_blanks
    from shapeprobe.monitoring.score import ScoringJob
    from shapeprobe.runtime.columns import select_model_inputs

    o.check_output_path(out, None, reader, acts, head, data)
    scorer = sp.load_monitor(reader) if is_monitor_path(reader) else sp.load_reader(reader, site=site, concept=concept)
    scoring = ScoringJob(scorer, false_positive_rate, positive, tokens)
    if acts is None and (model is None or not data):
        raise InputError("give saved activations, or both --model and --data")
    pool = scorer.source.get("pool")
    examples = o.read_examples(locals(), by_token=pool == "tokens") if data else None
    if acts is None and model is not None and examples is not None:
        loaded_model = sp.load(model, head=head, activation=activation, device=device, dtype=dtype)
        items = read_texts_with_blanks(examples, text) if isinstance(scorer, sp.Monitor) else None
        selection = select_model_inputs(
            loaded_model,
            examples,
            text,
            items or inputs,
            (),
            pool,
            at,
            truncate,  # type: ignore[arg-type]
            scoring.resolve_over(over),
        )
        table = scoring.score_inputs(loaded_model, selection.inputs)
    else:
        table = scoring.score_activations(sp.Activations.open(acts or {}))
    if unscored_count := table.attrs.get("unscored_count"):
        print(f"No score for {format_count(unscored_count, 'input')} with no token to read.", file=sys.stderr)
    if examples is not None and not tokens:
        table = join_input_columns(examples.table, table, flat=out is not None or not as_json)
    if not o.emit_table(table, "scores", out, as_json):
        print(to_csv(table), end="")
