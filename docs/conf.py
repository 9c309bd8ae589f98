"""Sphinx's settings for the manual. ``make docs`` builds it into ``site/``."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "_site"))

project = html_title = "shapeprobe"
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "navigation",
    "reference",
]

# Headings get the anchors that GitHub gives them, so one link works in both places.
myst_heading_anchors = 3
highlight_language = "text"
smartquotes = False  # It would turn the -- of an option into a dash.

autosummary_generate = False
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["_site/style.css"]
html_css_files = ["style.css"]
html_copy_source = html_show_copyright = html_use_index = html_domain_indices = False
html_show_search_summary = False  # Summaries are fetched, which a browser refuses for local files.
