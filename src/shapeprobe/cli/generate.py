from pathlib import Path
from typing import Annotated, Any

from typer import Option

import shapeprobe as sp
from shapeprobe.cli import generation_options as g
from shapeprobe.cli import options as o
from shapeprobe.core.errors import InputError

_FORWARDED_OPTIONS = (
    "num_responses",
    "text",
    "template_arguments",
    "dose",
    "at",
    "over",
    "remove",
    "batch_size",
    "out",
)


def command(
    model: o.Model,
    data: Annotated[list[Path], Option("--data", help="A table of prompts or chats. Repeatable.")],
    out: Annotated[Path, Option(help="The .jsonl or .csv file to write. The same command resumes an interrupted run.")],
    text: Annotated[str | None, Option(help="The column of prompts or chats.")] = None,
    columns: o.Columns = None,
    encoding: o.Encoding = None,
    num_responses: Annotated[int, Option(help="The number of responses to each prompt.")] = 1,
    max_new_tokens: g.MaxNewTokens = 256,
    temperature: g.Temperature = 1.0,
    top_k: g.TopK = None,
    top_p: g.TopP = 1.0,
    repetition_penalty: g.RepetitionPenalty = 1.0,
    template_arguments: Annotated[
        str | None, Option(help="""Variables for the chat template, as JSON: '{"enable_thinking": false}'.""")
    ] = None,
    reader: Annotated[
        Path | None, Option(help="Generate under the edit of this saved reader, or of an audit's output directory.")
    ] = None,
    site: g.ReaderSites = None,
    concept: o.ReaderConcept = None,
    dose: Annotated[float, Option(help="The multiple of the edit to apply.")] = 1.0,
    at: g.At = "all",
    over: g.Over = None,
    to: g.To = None,
    remove: g.Remove = False,
    erase: g.Erase = False,
    geometry: g.UseGeometry = False,
    apply: g.Apply = None,
    batch_size: Annotated[int | None, Option(help="The maximum number of sequences in a batch. Default: 128.")] = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    dtype: o.Dtype = None,
    as_json: o.Json = False,
) -> None:
    """Sample a model's responses to prompts, as a table to label and then audit or monitor."""
    from shapeprobe.data.responses import check_response_file

    arguments: dict[str, Any] = dict(locals(), pair=None)
    check_response_file(out, inputs=data)
    if reader is None and (
        edit_options := [name for name in ("site", "concept", "erase", "geometry", "apply") if arguments[name]]
    ):
        raise InputError(f"--{edit_options[0]} describes an edit, so it needs --reader")
    loaded_model = sp.load(model, device=device, dtype=dtype)
    _, edits, target = g.ReaderEdits([], {}, to) if reader is None else g.load_reader_edits(arguments, loaded_model)
    table = sp.generate_responses(
        loaded_model,
        o.read_examples(arguments, by_token=True, find_pairs=False),
        edits=edits,
        to=target,
        show_progress=True,
        **g.get_decoding_arguments(arguments),
        **{name: arguments[name] for name in _FORWARDED_OPTIONS},
    )
    if as_json:
        o.emit_table(table, "responses", None, as_json)
        return
    print(f"Wrote {len(table):,} responses to {out}.")
    if truncated_count := int((table["finish_reason"] == "length").sum()):
        print(f"{truncated_count:,} of them reached --max-new-tokens {max_new_tokens} before they ended.")
