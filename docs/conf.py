import monai_fgbg

project = "monai_fgbg"
release = monai_fgbg.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
default_role = "code"
myst_heading_anchors = 3
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
add_module_names = False
html_theme_options = {"page_width": "1150px"}
