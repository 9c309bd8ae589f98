"""The options that ``steer`` and ``generate`` share: decoding settings, and edits made from saved readers."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from typer import Option

import shapeprobe as sp
from shapeprobe.core.errors import InputError

MaxNewTokens = Annotated[int, Option(help="The maximum number of tokens to generate for each prompt.")]
Temperature = Annotated[float, Option(help="The sampling temperature; 0 is greedy decoding.")]
TopK = Annotated[int | None, Option(help="Sample only among this many of the most probable tokens.")]
TopP = Annotated[float, Option(help="Sample only among the most probable tokens with this total probability.")]
RepetitionPenalty = Annotated[float, Option(help="Above 1, lowers the logits of tokens that already occur.")]
ReaderSites = Annotated[
    list[str] | None, Option("--site", help="The site of the reader. Repeat it to edit several sites.")
]
At = Annotated[str, Option(help="Which tokens to edit: all, prompt, last or generated.")]
Over = Annotated[
    str | None,
    Option(help="Edit only these tokens: assistant, reasoning, tool_call, user, system, tool or last-turn; or A,B."),
]
To = Annotated[str | None, Option(help="Write this class or number through the reader's shape.")]
Remove = Annotated[bool, Option("--remove", help="Project the reader's directions out.")]
Erase = Annotated[bool, Option("--erase", help="Move every token onto the boundary of the reader's shape.")]
UseGeometry = Annotated[bool, Option("--geometry", help="With --to or --remove, use the concept's geometry.")]
Apply = Annotated[
    list[str] | None, Option(help="Apply a single reader's edit at these sites, as in 'block*'. Repeatable.")
]

_DECODING_OPTIONS = ("max_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "seed")


class ReaderEdits(NamedTuple):
    readers: list[Any]
    #: For each site, or tuple of sites and globs, its edit.
    edits: dict[Any, Any]
    #: The value of ``--to``, as a number where the concept is numeric.
    to: str | float | None


def get_decoding_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: arguments[name] for name in _DECODING_OPTIONS}


def load_reader_edits(arguments: Mapping[str, Any], model: Any) -> ReaderEdits:
    """Load the readers and edits that a command's ``arguments`` specify. They must have been fitted on ``model``."""
    erase, geometry, to, patterns = (arguments[name] for name in ("erase", "geometry", "to", "apply"))
    path, concept, sites = arguments["reader"], arguments["concept"], arguments["site"] or [None]
    if erase and (arguments["remove"] or geometry or to is not None):
        raise InputError("--erase cannot be combined with --remove, --geometry or --to")
    if patterns and len(sites) > 1:
        raise InputError(f"--apply takes one reader, so give one --site; got {len(sites)}")
    readers = [sp.load_reader(path, site=site, concept=concept) for site in sites]
    if geometry and (missing := [reader.site for reader in readers if reader.geometry is None]):
        raise InputError(f"the reader at {missing[0]} has no geometry")
    first = readers[0]
    if first.source and first.source["model"] != (model.identity(load=False) or model.identity(load=True)):
        raise InputError(f"the reader was fitted on {first.source['name']}, not on this {model.name}")
    edits: dict[Any, Any] = {
        reader.site: reader.geometry if geometry else reader.erase if erase else reader for reader in readers
    }
    if patterns:
        edits = {tuple(patterns): edits[first.site]}
    return ReaderEdits(readers, edits, _parse_number(to) if to is not None and first.form.numeric else to)


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"the concept is a number, so --to cannot be {text!r}") from None
