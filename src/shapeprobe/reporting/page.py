"""HTML pages that work offline."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from shapeprobe.core.text import format_score
from shapeprobe.reporting.figure import PlotlyJson
from shapeprobe.reporting.glossary import get_definition
from shapeprobe.reporting.packing import pack_json, pack_plotly_script


@cache
def create_environment(**template_globals: Any) -> Environment:
    """Create the Jinja environment for the templates, with ``template_globals`` visible in every macro."""
    environment = Environment(
        loader=PackageLoader("shapeprobe.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["score"] = lambda value: "" if value is None else f"{value:.3f}"
    environment.filters |= {"thousands": "{:,}".format, "packed": pack_json, "without_texts": _remove_point_texts}
    environment.globals |= {"get_definition": get_definition, "format_score": format_score}
    environment.globals |= {"plotly": pack_plotly_script} | template_globals
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def render_template(template: str, **values: Any) -> str:
    """Render ``template`` with ``values``, without any feature-specific globals."""
    return create_environment().get_template(template).render(**values)


def _remove_point_texts(spec: PlotlyJson) -> PlotlyJson:
    """Remove ``text`` from traces with row indices; the explorer supplies it, so that each text is stored once."""
    data = [{k: v for k, v in trace.items() if k != "text" or "customdata" not in trace} for trace in spec["data"]]
    return spec | {"data": data}
