"""The base class of results: a frozen dataclass that is also a mapping with the keys of its JSON form."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, dataclass_transform


class Record(Mapping[str, Any]):
    """A result whose fields are accessible by attribute or by key: ``causal.used`` or ``causal["used"]``.

    The keys exclude fields with ``repr=False``, and fields whose default and current value are both ``None``.
    """

    def __iter__(self) -> Iterator[str]:
        visible_fields = (field for field in fields(self) if field.repr)  # type: ignore[arg-type]
        return (
            field.name for field in visible_fields if field.default is not None or getattr(self, field.name) is not None
        )

    def __getitem__(self, key: str) -> Any:
        if key not in iter(self):
            raise KeyError(key)
        return getattr(self, key)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self.items())})"

    def to_dict(self) -> dict[str, Any]:
        """Convert the record to nested dicts and lists."""
        return {key: _to_builtin(value) for key, value in self.items()}


def _to_builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _to_builtin(item) for key, item in value.items()}
    return [_to_builtin(item) for item in value] if isinstance(value, list | tuple) else value


@dataclass_transform(frozen_default=True, kw_only_default=True)
def record[R: Record](cls: type[R]) -> type[R]:
    """Turn a subclass of ``Record`` into a frozen dataclass with keyword-only fields."""
    return dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)
