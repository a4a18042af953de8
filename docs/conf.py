"""Sphinx configuration."""

project = "flatscvi"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = "flatscvi"
exclude_patterns = ["_build"]
nb_execution_mode = "off"  # the notebooks are stored with their output, and CI runs them
myst_heading_anchors = 2
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_ivar = True
napoleon_use_rtype = False
