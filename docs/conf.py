"""Sphinx's settings. `sphinx-build docs site` builds the manual."""

from pathlib import Path

from sphinx.application import Sphinx

project = "atrpp-jax"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = project
html_show_copyright = False
html_copy_source = False

myst_heading_anchors = 3
highlight_language = "text"

default_role = "code"  # Docstrings mark code as Markdown does.
autodoc_member_order = "bysource"
autodoc_typehints = "none"
add_module_names = False
napoleon_use_ivar = True
napoleon_attr_annotations = False

# Two pages stand in the repository's root, where readers of a clone look for them.
_FROM_THE_ROOT = {"index": "README.md", "changelog": "CHANGELOG.md"}


def _use_the_root_file(app: Sphinx, page: str, source: list[str]) -> None:
    """Puts it in the place of the page's first line, which only links to it."""
    if page in _FROM_THE_ROOT:
        path = Path(app.srcdir).parent / _FROM_THE_ROOT[page]
        app.env.note_dependency(path)
        text = path.read_text("utf-8").replace("](docs/", "](")
        source[0] = text.replace("](CHANGELOG.md", "](changelog.md") + source[0].partition("\n")[2]


def setup(app: Sphinx) -> None:
    """Sphinx calls this."""
    app.connect("source-read", _use_the_root_file)
