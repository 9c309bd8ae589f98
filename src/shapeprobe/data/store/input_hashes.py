"""A hash of each captured text, so that labels which carry the texts can be checked against the activations."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError

Hashes = NDArray[np.uint64]

#: The sentinel for an input whose hash was not saved.
UNKNOWN_HASH = 0


def hash_inputs(inputs: Iterable[Any]) -> Hashes:
    """Hash each of ``inputs``: texts, pairs, chats, or lists of words or ids. Surrounding whitespace is ignored."""
    texts = (
        item.strip() if isinstance(item, str) else json.dumps(item, sort_keys=True, default=str) for item in inputs
    )
    digests = (hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<u8").copy()


def match_rows(captured: Hashes, labelled: Hashes, column: str, copies_agree: bool) -> NDArray[np.intp] | None:
    """Return the row in ``labelled`` of each ``captured`` hash, or ``None`` to keep the existing order.

    ``copies_agree`` is true if equal texts have equal activations, which fails with per-row read positions.
    """
    known = captured != UNKNOWN_HASH
    differing = known & (captured != labelled)
    if not differing.any():
        return None
    captured_order, label_order = np.argsort(captured, kind="stable"), np.argsort(labelled, kind="stable")
    if np.array_equal(captured[captured_order], labelled[label_order]) and (
        copies_agree or len(set(captured)) == len(captured)
    ):
        return label_order[np.argsort(captured_order)]
    # Texts that were cleaned or put into a prompt before capture differ too, but are not found in other rows.
    is_displaced = differing & np.isin(captured, labelled)
    if is_displaced.sum() > min(differing.sum() / 2, (known & ~differing).sum()):
        row = int(is_displaced.argmax())
        raise build_order_error(row, int((labelled == captured[row]).argmax()), column)
    return None


def build_order_error(captured_row: int, label_row: int, column: str) -> InputError:
    return InputError(
        f"the labels are not those of the captured inputs, in order: the text captured in row {captured_row} is in row"
        f" {label_row} of {column}; use the table that was captured, capture this one, or drop {column} to take"
        " the labels in the order given"
    )
