"""Options that several commands share, and functions that save and print results."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from shapeprobe.core.errors import InputError
from shapeprobe.core.files import OutputKind, check_directory, check_file
from shapeprobe.core.files.local_paths import format_command

if TYPE_CHECKING:
    from shapeprobe.data.examples import Examples

Model = Annotated[str, Option("--model", help="A Hub name[@revision], a directory, an adapter or module:callable.")]
Head = Annotated[Path | None, Option(help="The state dict of a plain MLP on top of the model.")]
Activation = Annotated[str, Option(help="The head's activation function.")]
Data = Annotated[list[Path], Option("--data", help="A table of examples. Repeat it, and the file becomes a context.")]
Test = Annotated[Path | None, Option(help="A table of test examples.")]
Acts = Annotated[Path, Argument(help="A store, or an .npz, .npy, .safetensors or .pt file with one array per site.")]
Labels = Annotated[list[Path], Option("--labels", help="A table with one row per input. Repeatable.")]
Names = Annotated[Path | None, Option(help="A JSON list, or lines, naming the entries of a list of labels.")]
Concepts = Annotated[list[str] | None, Option("--concept", help="A column to explain, or a glob. Repeatable.")]
Sites = Annotated[list[str] | None, Option("--site", help="A site, a glob, or a difference like h3-h2. Repeatable.")]
Group = Annotated[str | None, Option(help="A column whose rows stay on one side of every split.")]
Split = Annotated[str | None, Option(help="A column that reads 'test' on the test rows.")]
Text = Annotated[str | None, Option(help="The column of texts, chats, words or images; A,B for sentence pairs.")]
Pair = Annotated[str | None, Option(help="A,B: two columns that hold contrast pairs.")]
Columns = Annotated[str | None, Option(help="The column names of a file with no header, such as label,text.")]
Encoding = Annotated[str | None, Option(help="The encoding of a text file, such as cp1252. Default: UTF-8.")]
InputColumns = Annotated[list[str] | None, Option("--input", help="A numeric input column, or a glob. Repeatable.")]
Pool = Annotated[str | None, Option(help="last, mean, first or tokens. Default: last if causal, else mean.")]
At = Annotated[str | None, Option(help="A column naming the word, or start:end characters, to read at.")]
Over = Annotated[
    str | None,
    Option(
        help="Read only some tokens: assistant, user, system, tool, reasoning, tool_call or last-turn, several of these"
        " joined by commas, or a column of spans."
    ),
]
Truncate = Annotated[str | None, Option(help="Truncate texts that are too long: start or end.")]
Kinds = Annotated[list[str] | None, Option("--kind", help="COLUMN=numeric or COLUMN=categorical. Repeatable.")]
Families = Annotated[list[str] | None, Option("--family", help="NAME=GLOB: explain these columns as one. Repeatable.")]
Contexts = Annotated[
    list[str] | None, Option("--context", help="Try only these columns as contexts; 'none' disables contexts.")
]
Units = Annotated[str | None, Option(help="Analyse only these units, such as 0-7,12.")]
EraseLinear = Annotated[bool, Option("--erase-linear", help="Erase each concept's linear component first.")]
Margin = Annotated[float, Option(help="The accuracy that a shape must gain over the linear probe.")]
Controls = Annotated[bool, Option("--controls", help="Also run the slower controls.")]
Seed = Annotated[int, Option(help="The seed of every random choice.")]
Memory = Annotated[float, Option(help="The memory limit in gigabytes; larger sites are streamed.")]
Jobs = Annotated[int | None, Option("--jobs", help="Processes to search sites in. Default: one for each thread.")]
Ray = Annotated[str | None, Option(help="The address of a Ray cluster to distribute the work over.")]
Device = Annotated[str | None, Option(help="Default: a CUDA GPU if there is one, else the CPU.")]
Dtype = Annotated[
    str | None, Option(help="float32, bfloat16 or float16. Default: float32 on a CPU, else the checkpoint's own.")
]
Unpadded = Annotated[bool, Option("--unpadded", help="In arrays of sequences × positions × width, nothing is padding.")]
Cache = Annotated[bool, Option(help="Cache and reuse captured activations.")]
WithExamples = Annotated[
    bool, Option("--examples/--no-examples", help="Quote texts and rows of the data in the report.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON document instead of tables.")]
Out = Annotated[Path, Option(help="The output directory.")]
ReaderPath = Annotated[Path, Argument(help="A saved reader, or the output directory of an audit.")]
ReaderSite = Annotated[str | None, Option("--site", help="Which site's reader, where there are several.")]
ReaderConcept = Annotated[str | None, Option("--concept", help="Which concept's reader, where there are several.")]
OptionalOut = Annotated[Path | None, Option(help="The output directory for the report and the findings.")]


def parse_assignments(values: Sequence[str] | None, option: str) -> dict[str, str]:
    if invalid := [value for value in values or [] if "=" not in value]:
        raise InputError(f"{option} takes NAME=VALUE, not {invalid[0]!r}")
    return dict(value.split("=", 1) for value in values or [])


def parse_units(text: str | None) -> list[int] | None:
    if text is None:
        return None
    try:
        spans = [[int(end) for end in part.split("-")] for part in text.split(",")]
    except ValueError:
        raise InputError(f"--units takes numbers and ranges such as 0-7,12, not {text!r}") from None
    return [unit for span in spans for unit in range(span[0], min(span[-1], 1 << 24) + 1)]


def build_analysis_keywords(args: dict[str, Any]) -> dict[str, Any]:
    """Convert a command's ``args`` to the keyword arguments of ``Options``."""
    forwarded_names = (
        "names",
        "group",
        "split",
        "text",
        "pair",
        "columns",
        "encoding",
        "erase_linear",
        "margin",
        "controls",
        "seed",
        "memory",
        "n_jobs",
        "ray",
        "device",
    )
    return (
        {name: args[name] for name in forwarded_names if name in args}
        | {
            "concepts": args["concept"] or (),
            "sites": args["site"] or (),
            "kinds": parse_assignments(args["kind"], "--kind"),
            "families": parse_assignments(args["family"], "--family"),
            "show_progress": True,
        }
        | (_build_search_keywords(args) if "context" in args else {})
    )


def _build_search_keywords(args: Mapping[str, Any]) -> dict[str, list[str] | list[int] | None]:
    return {"contexts": [] if args["context"] == ["none"] else args["context"], "units": parse_units(args["units"])}


def read_examples(args: dict[str, Any], *, by_token: bool = False, find_pairs: bool = True) -> "Examples":
    """Read the ``--data`` tables in a command's ``args``, and print the parser's notes to standard error."""
    from shapeprobe.data.examples import Examples
    from shapeprobe.data.readers.parsed_table import TableOptions

    options = TableOptions(
        args["encoding"], args["columns"], args["pair"], args["text"], find_pairs, join_completions=find_pairs
    )
    examples = Examples.read(args["data"], by_token=by_token, options=options)
    for note in examples.notes:
        print(note, file=sys.stderr)
    return examples


def check_output_path(out: Path | None, kind: OutputKind | None, *inputs: object) -> None:
    """Validate that ``out`` is writable as a directory of ``kind``, or as a file if ``kind`` is None."""
    if out is None:
        return
    if kind is None:
        check_file(out, inputs=inputs)
    else:
        check_directory(out, kind, inputs=inputs)


def get_command_line() -> str:
    return format_command(["shapeprobe", *sys.argv[1:]])


def emit_table(table: Any, name: str, out: Path | None, as_json: bool, **extra_fields: Any) -> bool:
    """Write ``table`` to ``out`` as CSV, print it if ``as_json``, and return whether either was requested."""
    from shapeprobe.core.export import to_json, write_csv

    if out is not None:
        write_csv(table, out)
    if as_json:
        print(to_json({"schema": 1, name: table.to_dict("records"), **extra_fields}))
    return out is not None or as_json


def emit_result(result: Any, out: Path | None, as_json: bool, examples: bool = True) -> None:
    """Save ``result`` to ``out`` and print it. Unless ``examples`` is true, the report quotes no data."""
    result = (result if examples else result.without_examples()).with_command(get_command_line())
    report = None if out is None else result.save(out)
    if as_json:
        print(result.to_json())
    else:
        result.show()
    if report is not None:
        print(f"Report: {report}", file=sys.stderr if as_json else sys.stdout)
