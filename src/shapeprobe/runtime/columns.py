"""Selecting a model's inputs from the columns of a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from shapeprobe.core.errors import InputError, format_names, unknown
from shapeprobe.core.text import as_list
from shapeprobe.data.examples import Examples
from shapeprobe.data.readers.cells import TEXT_NAMES
from shapeprobe.runtime.inputs import ModelInputs, Pool, Truncate
from shapeprobe.runtime.model import Model
from shapeprobe.runtime.text.turns import OVER_NAMES, parse_over


class TableInputs(NamedTuple):
    inputs: ModelInputs
    text: str | None  # the column of texts, chats or image paths
    columns: list[str]  # every other column that is consumed as input


def select_model_inputs(
    model: Model | None,
    examples: Examples,
    text: str | None = None,
    inputs: Any = None,
    concepts: Sequence[str] = (),
    pool: Pool | None = None,
    at: str | None = None,
    truncate: Truncate | None = None,
    over: str | Sequence[str] | None = None,
    tools: Any = None,
    template_arguments: Any = None,
) -> TableInputs:
    """Build the model's inputs from ``examples``. ``inputs`` is column names, globs or the input values."""
    input_spec = (model.expects if model else None) or {}
    inputs = input_spec.get("columns") if inputs is None else inputs
    are_column_names = isinstance(inputs, str) or (
        isinstance(inputs, list | tuple) and len(inputs) != len(examples.table)
    )
    text = examples.find_text_column(text, required=inputs is None)
    if text is None and inputs is None and model is not None and model.is_pretrained:
        # A language model needs text, so a numeric column with a text column's name is read as text.
        text = next((name for name in examples.table if name.casefold() in TEXT_NAMES), None)
    columns = []
    if inputs is not None and not are_column_names:
        items = inputs
    elif text is not None and not inputs:
        items = examples.get_inputs(text) if parse_over(over) is None else examples.build_chats(text)
    elif not inputs and model is not None and model.is_pretrained:
        raise InputError(f"no column holds text; name one with --text: {format_names(examples.table.columns)}")
    else:
        columns = examples.find_input_columns(as_list(inputs), concepts)
        items = examples.stack_numbers(columns)
    positions = None
    if at is not None:
        columns = [*columns, examples.resolve_column(at)]
        positions = examples.get_positions(columns[-1])
    elif pool is None and examples.labels_words:
        pool = "tokens"
    token_selector: Any = over
    if over is not None and parse_over(over) is None:
        if not isinstance(over, str) or over.strip().casefold() not in (name.casefold() for name in examples.table):
            names = over.split(",") if isinstance(over, str) else over
            name = next((name for name in names if str(name).strip() not in OVER_NAMES), over)
            raise unknown("role or column", str(name), [*OVER_NAMES, *examples.table])
        columns = [*columns, examples.resolve_column(over)]
        token_selector = examples.table[columns[-1]].to_numpy(object)
    prepared = ModelInputs.from_values(
        items, pool or input_spec.get("pool"), positions, truncate, token_selector
    ).with_template(tools, template_arguments)
    if len(prepared) != len(examples.table):
        raise InputError(f"there are {len(prepared):,} inputs but {len(examples.table):,} rows of labels")
    return TableInputs(prepared, text, columns)
