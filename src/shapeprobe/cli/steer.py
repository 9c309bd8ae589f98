from pathlib import Path
from typing import Annotated, Any, cast

from typer import Option

import shapeprobe as sp
from shapeprobe.cli import generation_options as g
from shapeprobe.cli import options as o
from shapeprobe.core.errors import InputError


def command(
    model: o.Model,
    reader: Annotated[Path, Option(help="A saved reader, or the output directory of an audit.")],
    site: g.ReaderSites = None,
    concept: o.ReaderConcept = None,
    prompt: Annotated[list[str] | None, Option(help="A plain text to continue. Repeatable.")] = None,
    data: Annotated[Path | None, Option(help="A table of prompts or chats.")] = None,
    text: o.Text = None,
    pair: o.Pair = None,
    columns: o.Columns = None,
    encoding: o.Encoding = None,
    dose: Annotated[
        list[float] | None, Option(help="Repeatable; by default -4 -2 0 2 4 class differences, or 0 and 1 removals.")
    ] = None,
    at: g.At = "all",
    over: g.Over = None,
    to: g.To = None,
    remove: g.Remove = False,
    erase: g.Erase = False,
    geometry: g.UseGeometry = False,
    apply: g.Apply = None,
    judge: Annotated[str | None, Option(help="A classifier that scores the generated text.")] = None,
    max_new_tokens: g.MaxNewTokens = 24,
    temperature: g.Temperature = 0.0,
    top_k: g.TopK = None,
    top_p: g.TopP = 1.0,
    repetition_penalty: g.RepetitionPenalty = 1.0,
    export: Annotated[Path | None, Option(help="Write the direction as .safetensors or as a llama.cpp .gguf.")] = None,
    out: Annotated[Path | None, Option(help="A CSV file for every generated text.")] = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    dtype: o.Dtype = None,
    as_json: o.Json = False,
) -> None:
    """Generate text while adding, removing or rewriting a concept, with a random direction as the control."""
    from shapeprobe.core.export import join_input_columns, write_csv
    from shapeprobe.reporting import terminal
    from shapeprobe.runtime.columns import select_model_inputs

    arguments = dict(locals())
    for file in (out, export):
        o.check_output_path(file, None, reader, data)
    loaded_model = sp.load(model, device=device, dtype=dtype)
    readers, edits, target = g.load_reader_edits(arguments, loaded_model)
    prompts = prompt or (
        select_model_inputs(loaded_model, o.read_examples(arguments, find_pairs=False), text).inputs if data else None
    )
    if prompts is None and export is None:
        raise InputError("give --prompt or --data to generate, or --export to save the direction")
    if export is not None:
        directions = {site_reader.site: site_reader for site_reader in readers}
        sp.export_directions(directions, export, architecture=cast(Any, loaded_model.body.module).config.model_type)
    if prompts is None:
        return
    result = sp.steer(
        loaded_model,
        prompts,
        edits,
        doses=dose or ((0, 1) if remove or erase or geometry else (-4, -2, 0, 2, 4)),
        at=cast(Any, at),
        over=over,
        to=target,
        remove=remove,
        judge=judge,
        show_progress=True,
        **g.get_decoding_arguments(arguments),
    )
    if out is not None:
        keys = ["direction", "dose", "prompt"]
        write_csv(join_input_columns(result.table[keys], result.table.drop(columns=keys), flat=True), out)
    curve = result.curve()
    o.emit_table(result.table, "generations", None, as_json, curve=curve.to_dict("records"), settings=result.settings)
    if not as_json:
        curve = curve.merge(result.table.groupby(["direction", "dose"], as_index=False)["text"].first())
        terminal.print_table(
            list(curve.columns), curve.to_numpy().tolist(), "The text shown continues the first prompt."
        )
