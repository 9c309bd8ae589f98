"""Batching sequence classifiers, which locate each row's last token by ``config.pad_token_id`` and not by the mask."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

#: Matches no token. Rows with this as their pad token are never padded.
NO_PAD_TOKEN = -1


def find_classifier_configs(root: nn.Module) -> list[Any]:
    """The text configuration of each transformers sequence classifier in ``root``."""
    modules: Iterable[Any] = root.modules()
    return [
        module.config.get_text_config()
        for module in modules
        if hasattr(module, "base_model_prefix")
        and any(base.__name__.endswith("ForSequenceClassification") for base in type(module).__mro__)
    ]


def select_pad_token_id(classifier_config: Any, rows: Iterable[Sequence[int]]) -> int:
    """The classifier's own pad token or, if it has none, the lowest id that ends none of the ``rows``."""
    token_ids = range(getattr(classifier_config, "vocab_size", 0))
    if (declared_id := classifier_config.pad_token_id) is not None:
        return declared_id if declared_id in token_ids else NO_PAD_TOKEN
    last_ids = {row[-1] for row in rows}
    return next((token_id for token_id in token_ids if token_id not in last_ids), NO_PAD_TOKEN)


@contextmanager
def declare_pad_token(classifier_configs: Sequence[Any], inputs: Mapping[str, Any]) -> Iterator[None]:
    """Set each undefined ``pad_token_id`` to the id that ``inputs`` are padded with, for one forward pass."""
    undefined = [config for config in classifier_configs if config.pad_token_id is None]
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    has_mask = undefined and ids is not None and mask is not None and mask.shape == ids.shape
    pad_token_id = next(iter(ids[mask == 0].tolist() if has_mask else ()), NO_PAD_TOKEN)  # type: ignore[index]
    try:
        for config in undefined:
            config.pad_token_id = pad_token_id
        yield
    finally:
        for config in undefined:
            config.pad_token_id = None
