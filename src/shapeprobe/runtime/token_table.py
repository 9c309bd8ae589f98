"""A table of the text, position and role of each token of a model's inputs."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError
from shapeprobe.data.message_parts import MessagePart
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.network import Network
from shapeprobe.runtime.text.detokenizer import Detokenizer
from shapeprobe.runtime.text.turns import list_role_texts
from shapeprobe.runtime.token_batching import TokenLoader

TEMPLATE = "template"


def build_token_table(network: Network, inputs: ModelInputs, index: NDArray[np.int32] | None = None) -> pd.DataFrame:
    """Return ``input``, ``position``, ``role``, ``part`` and ``token`` for every token, or for those in ``index``.

    The tokens of a message concatenate to its text, with whitespace attached to the following token. Tokens that the
    tokenizer or chat template added have the role and part ``template``.
    """
    loader, rows = network.create_loader(replace(inputs, pool="tokens", at=None, over=None)), []
    if not isinstance(loader, TokenLoader) or loader.tokens[0].spans is None:
        raise InputError("only texts and chats have tokens to show, and only with the model's tokenizer")
    detokenizer, part_names = Detokenizer(network.tokenizer), [part.name.lower() for part in MessagePart]
    for row, (item, tokens) in enumerate(zip(inputs.items, loader.tokens, strict=True)):
        messages, ends = list_role_texts(item), dict[int, int]()
        pieces, parts = detokenizer.decode_tokens(tokens.ids), np.asarray(tokens.parts).tolist()
        for position, (start, end, message) in enumerate(np.asarray(tokens.spans).tolist()):
            role, text = messages[message] if message >= 0 else (TEMPLATE, "")
            if message < 0:
                piece = network.tokenizer.decode([tokens.ids[position]])
            elif start == end or parts[position] == MessagePart.TOOL_CALL:
                piece = pieces[position]
            else:
                previous_end = ends.get(message, start)
                is_contiguous = previous_end <= end and not text[previous_end:start].strip()
                piece, ends[message] = text[previous_end if is_contiguous else start : end], end
            rows.append((row, position, role, part_names[parts[position]], piece))
    table = pd.DataFrame(rows, columns=["input", "position", "role", "part", "token"])
    if index is None:
        return table
    input_offsets = np.flatnonzero(table["position"] == 0)
    return table.iloc[input_offsets[index[:, 0]] + index[:, 1]].reset_index(drop=True)
