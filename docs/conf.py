"""Sphinx's settings for `make docs`. The source directory is the repository's root."""

import re

from ipython_pygments_lexers import IPython3Lexer
from sphinx.application import Sphinx

project = html_title = "nbdist"
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = ["**/.ipynb_checkpoints"]  # JupyterLab copies each page that it opens
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
smartquotes = False  # it would turn the "--" of an option into a dash
default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True


def append_navigation(_: Sphinx, name: str, source: list[str]) -> None:
    """Makes a section of the sidebar from each table of pages in the README."""
    if name == root_doc:
        readme = source[0]
        for caption, table in re.findall(r"^\| (\w+) \|.*\n\|-.*\n((?:\| \[.*\n)+)", readme, re.M):
            pages = re.findall(r"^\| \[.*?\]\((.*?)\.md\)", table, re.M)
            lines = ["```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```"]
            source[0] += "\n" + "\n".join(lines) + "\n"


def format_examples(
    _app: Sphinx, _kind: str, _name: str, _value: object, _options: object, lines: list[str]
) -> None:
    """Renders a docstring's example as code, also if it has no `>>>` prompts."""
    if "Example:" in lines:
        index = lines.index("Example:")
        lines[index : index + 1] = [".. rubric:: Example", "", "::", ""]


def setup(app: Sphinx) -> None:
    app.add_lexer("python", IPython3Lexer)  # the examples use magics
    app.connect("source-read", append_navigation)
    app.connect("autodoc-process-docstring", format_examples, priority=400)  # before napoleon
