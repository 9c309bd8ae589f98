"""Compressed page payloads, which the browser decompresses on demand."""

import base64
import gzip
import json
from functools import cache
from importlib.resources import files


def pack_json(value: object) -> str:
    """Encode ``value`` as base64 gzipped JSON, the format that ``unpackJson`` in ``page.js`` reads."""
    return base64.b64encode(gzip.compress(json.dumps(value, separators=(",", ":")).encode(), 6, mtime=0)).decode()


@cache
def pack_plotly_script() -> str:
    return pack_json(files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8"))
