from collections.abc import Iterable
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import shapeprobe as sp
from shapeprobe.cli import options as o
from shapeprobe.core.errors import InputError, unknown


def command(
    model: Annotated[str, Option(help="A transformers model, or a word2vec, GloVe or fastText file.")],
    words: Annotated[list[str] | None, Argument(help="A B C: A is to B as C is to what?")] = None,
    questions: Annotated[Path | None, Option(help="A file with four words to a line, in ': sections'.")] = None,
    inner_product: Annotated[
        str, Option(help="euclidean, or causal (whitened by the unembedding's covariance).")
    ] = "euclidean",
    unembedding: Annotated[
        bool, Option("--unembedding", help="Use a model's output vectors, not its input ones.")
    ] = False,
    limit: Annotated[
        int | None, Option(min=1, help="Load only this many words from a file; published scores use 300000.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Solve one analogy or score a file of them, with the input words excluded and allowed."""
    from shapeprobe.algebra.analogy import read_questions
    from shapeprobe.core.export import to_json
    from shapeprobe.reporting import terminal

    if len(words or []) != (0 if questions else 3):
        raise InputError(f"give three words, as in 'man king woman', or --questions; got {len(words or [])} words")
    if inner_product not in ("euclidean", "causal"):
        raise unknown("inner product", inner_product, ["euclidean", "causal"])
    sections = read_questions(questions) if questions else {}
    vectors = sp.WordVectors.load(model, limit=limit, output=unembedding)
    vectors = vectors.whitened() if inner_product == "causal" else vectors
    if as_json:
        document = sp.analogy(vectors, *words) if words else sp.score_analogies(vectors, sections)
        print(to_json({"schema": 1, "inner_product": inner_product, **document}))
    elif words:
        result = sp.analogy(vectors, *words)
        terminal.print_lines(
            f"{words[0]} is to {words[1]} as {words[2]} is to {result['answer']}, with a residual of"
            f" {result['residual']:.3g}"
            f" ({result['relative_residual']:.2f} of the step from {words[0]} to {words[1]}).",
            f"With the input words allowed, the nearest is {result['answer_including_inputs']}.",
        )
        pairs: Iterable[Any] = zip(*result["neighbours"].values(), strict=True)
        rows = ([cell for e in pair for cell in (e["word"] + " (input)" * e["is_input"], e["score"])] for pair in pairs)
        terminal.print_table(["3CosAdd", "", "3CosMul", ""], rows)
    else:
        accuracies = itemgetter("accuracy_excluding_inputs", "accuracy_including_inputs")
        scores = sp.score_analogies(vectors, sections)
        parts = [*((part["section"], part) for part in scores["sections"]), ("all", scores)]
        header = ["section", "posed", "not posed", "3CosAdd", "inputs allowed", "3CosMul", "inputs allowed"]
        terminal.print_table(
            header,
            ([name, p["questions"], p["skipped"], *accuracies(p), *accuracies(p["3cosmul"])] for name, p in parts),
        )
