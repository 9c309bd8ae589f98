import json
from typing import Annotated

from typer import Argument

from shapeprobe.cli import options as o
from shapeprobe.core.errors import unknown


def command(action: Annotated[str, Argument(help="list or clear")] = "list", as_json: o.Json = False) -> None:
    """List or clear cached activations. SHAPEPROBE_CACHE sets the cache directory."""
    from shapeprobe.data.store.cache import clear_cache, get_cache_directory, list_cache_entries
    from shapeprobe.reporting import terminal

    if action not in ("list", "clear"):
        raise unknown("action", action, ["list", "clear"])
    entries = clear_cache() if action == "clear" else list_cache_entries()
    if as_json:
        print(json.dumps({"schema": 1, "entries": [entry._asdict() for entry in entries]}, default=str))
        return
    if entries and action == "list":
        rows = (
            [e.path.name, e.model, e.sites, f"{e.bytes / 1e6:,.0f}", "" if e.complete else "unfinished"]
            for e in entries
        )
        terminal.print_table(["key", "model", "sites", "MB", ""], rows)
    size = sum(entry.bytes for entry in entries) / 1e6
    terminal.print_lines(
        f"{'Removed ' * (action == 'clear')}{len(entries)} captures, {size:,.0f} MB, in {get_cache_directory()}"
    )
