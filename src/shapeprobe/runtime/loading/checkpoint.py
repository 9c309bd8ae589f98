"""The location of a pretrained model: a local directory, or ``org/name[/subfolder][@revision]`` on the Hub."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from shapeprobe.core.errors import InputError, first_line

ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None = None
    subfolder: str = ""

    @classmethod
    def parse(cls, source: str) -> "Checkpoint":
        """Parse ``source`` as a directory if one exists, and otherwise as a Hub name, which is never a ``Path``."""
        if (path := Path(source).expanduser()).is_dir():
            return cls(str(path))
        name, _, revision = source.partition("@")
        parts = name.split("/")
        return cls("/".join(parts[:2]), revision or None, "/".join(parts[2:]))

    @property
    def directory(self) -> Path | None:
        return Path(self.name) if Path(self.name).is_dir() else None

    @property
    def hub_arguments(self) -> dict[str, str | None]:
        """The ``revision`` and ``subfolder`` keyword arguments for ``from_pretrained``."""
        return {"revision": self.revision, "subfolder": self.subfolder}

    def find_local_file(self, filename: str) -> Path | None:
        """Return the local path of ``filename``, or ``None`` if it is not on disk. Makes no network request."""
        if self.directory is not None:
            return path if (path := self.directory / filename).is_file() else None
        from huggingface_hub.file_download import try_to_load_from_cache

        try:
            cached_path = try_to_load_from_cache(
                self.name, f"{self.subfolder}/{filename}".lstrip("/"), revision=self.revision
            )
        except ValueError:  # The name is not a valid Hub repository id.
            return None
        return Path(cached_path) if isinstance(cached_path, str) else None

    def fetch_file(self, filename: str) -> Path | None:
        """Return the local path of ``filename``, downloading it if necessary; ``None`` if it does not exist."""
        from transformers.utils import cached_file

        cached_path = cached_file(
            self.name, filename, _raise_exceptions_for_missing_entries=False, **self.hub_arguments
        )
        return Path(cached_path) if cached_path else None

    def get_base_checkpoint(self) -> "Checkpoint | None":
        """Return the base model's checkpoint if this checkpoint is an adapter, and otherwise ``None``."""
        if (path := self.find_local_file(ADAPTER_CONFIG)) is None:
            return None
        try:
            config = json.loads(path.read_bytes())
            base = Checkpoint.parse(config["base_model_name_or_path"] or "")
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"cannot read {path}: {first_line(error)}") from error
        if not config["base_model_name_or_path"]:
            raise InputError(f"the adapter {self.name} does not name its base model; load it with peft and pass that")
        return base if base.directory else replace(base, revision=config.get("revision"))
