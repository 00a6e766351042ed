"""Sphinx's settings: `sphinx-build docs build/manual` builds the manual."""

project = "lazyad"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_title = "lazyad"
html_show_copyright = False
default_role = "code"
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_default_options = {"members": True}
