"""Renders HTML that needs no other file, and in which users' text stays text."""

from __future__ import annotations

import base64
import io
from functools import cache
from typing import Any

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
    return environment


def image(png: bytes) -> str:
    """An address that holds the PNG itself, for the `src` of an image."""
    return "data:image/png;base64," + base64.b64encode(png).decode()


def as_file(plot: Figure, format: str = "png") -> bytes:
    """The contents of a file of the plot, in a format such as "png", "pdf" or "svg"."""
    buffer = io.BytesIO()
    plot.savefig(buffer, format=format, dpi=120)
    return buffer.getvalue()
