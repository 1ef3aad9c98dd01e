"""Renders HTML that needs no other file, and in which users' text stays text."""

from __future__ import annotations

import base64
import io
from functools import cache
from typing import Any, NamedTuple

import jinja2
from matplotlib.figure import Figure

from atrpp_jax.analysis.tables import figure


def render(template: str, **values: Any) -> str:
    """The page that a file of `templates/` gives for these values, which are escaped."""
    return _environment().get_template(template).render(**values)


@cache  # It keeps the templates that it has compiled.
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("atrpp_jax.analysis", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = figure
    environment.filters["address"] = _address
    return environment


class Picture(NamedTuple):
    """A figure as two files: one for the screen, and one for a paper."""

    png: bytes
    pdf: bytes


def picture(plot: Figure) -> Picture:
    """Draws it in both formats."""
    png = as_file(plot)
    plot.set_layout_engine("none")  # The layout is half of the work, and is known by now.
    return Picture(png, as_file(plot, "pdf"))


def as_file(plot: Figure, format: str = "png") -> bytes:
    """The contents of a file of the plot, in a format such as "png", "pdf" or "svg"."""
    buffer = io.BytesIO()
    plot.savefig(buffer, format=format, dpi=120)
    return buffer.getvalue()


def _address(contents: bytes, kind: str) -> str:
    """One that holds the file itself, so that the page needs no other."""
    return f"data:{kind};base64,{base64.b64encode(contents).decode()}"
