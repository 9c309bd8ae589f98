"""The responses of an unfinished run of ``generate_responses``, from which the next run resumes."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from shapeprobe.core.files import unfinished, unfinished_path

#: The number of test logits that are stored to identify the model and the edits.
_LOGIT_COUNT = 256


class ResponseJournal:
    """A JSON Lines file in the private directory beside ``output_path``: a header, then a line for each batch.

    An earlier journal is resumed only if it has the same ``request_key`` and ``are_close`` accepts its test logits.
    Those logits detect changes that the key does not cover, such as user-installed hooks.
    """

    def __init__(
        self, output_path: Path, request_key: str, test_logits: Tensor, are_close: Callable[[Tensor, Tensor], bool]
    ) -> None:
        name = f"{output_path.name}.journal"
        self._path, self._request_key = unfinished_path(output_path.parent, name), request_key
        logits = test_logits[:: max(1, len(test_logits) // _LOGIT_COUNT)].float().cpu()
        header, *batches = self._read_records() or [{}]
        is_same_run = header.get("request") == request_key and are_close(torch.tensor(header["logits"]), logits)
        #: The new tokens of each finished request, by stream key.
        self.responses = {
            int(key): tokens
            for batch in batches
            if is_same_run and batch["request"] == request_key
            for key, tokens in batch["responses"].items()
        }
        # Rewriting drops a line that the interruption left incomplete.
        with unfinished(output_path.parent, name) as temporary_path:
            header_line = json.dumps({"request": request_key, "logits": logits.tolist()})
            temporary_path.write_text(f"{header_line}\n{self._format_batch(self.responses)}", encoding="ascii")

    def append(self, responses: Mapping[int, list[int]]) -> None:
        with self._path.open("a", encoding="ascii") as file:
            file.write(self._format_batch(responses))

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)

    def _format_batch(self, responses: Mapping[int, list[int]]) -> str:
        return json.dumps({"request": self._request_key, "responses": responses}) + "\n"

    def _read_records(self) -> list[dict]:
        """Return the records before the first line that is not valid JSON."""
        records = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else []:
            try:
                records.append(json.loads(line))
            except ValueError:
                break
        return records
