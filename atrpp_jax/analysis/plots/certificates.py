"""The certificate of each trial, drawn along its blocks.

Block l spans x from l to l + 1, so its input is at x = l. Rows run downwards from y = 0.
"""

from __future__ import annotations

import dataclasses
import math
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from atrpp_jax.analysis import certificate_text, tables
from atrpp_jax.analysis.labels import edit_label, subset_label, trial_label
from atrpp_jax.analysis.plots.style import Figure, styled, wrapped
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.interventions.certificate.scores import ALL_BLOCKS, Score

_MOST_PANELS = 24
_MOST_BLOCKS_SIDE_BY_SIDE = 6
_MOST_BLOCKS_PRINTED = 16
_INCHES_PER_ROW = 0.21
_INCHES_PER_BLOCK = 0.8
_LABEL_INCHES = 1.5
_PAGE_INCHES = 11
_LETTERS_PER_BLOCK = 12
_BOX_ROWS = 2.6
_ROWS_PER_LINE = 0.55  # Of a mixer's name.
_CELL_WIDTH = 0.86
_STORE_COLOURS = {"cache": "#E69F00", "state": "#009E73"}
_BINDING_ROWS = {"residual": "in the residual stream", "in_mixer": "inside the mixer"}


@styled
def certificate(results: Results, hops: int | None = None) -> Figure:
    """Each trial's binding, store and program, block by block, under a sentence that reads them.

    Args:
        results: Up to 24 trials that have a certificate.
        hops: The hop count of the program that is drawn. By default, the most.
    """
    trials = [stored for stored in results if stored.certificate]
    if not trials:
        raise InputError("no trial has a certificate; run again, with signature.pairs above 0")
    if len(trials) > _MOST_PANELS:
        raise bad_value(
            "trials", len(trials), f"select at most {_MOST_PANELS}, as by select(seed=0)"
        )
    for stored in trials:
        if hops not in (None, *stored.certificate.hop_counts):
            remedy = f"no program was measured there; use None, or {stored.certificate.hop_counts}"
            raise bad_value("hops", hops, remedy)

    parts = [part for stored in trials for part in _each_algorithm(stored)]
    deepest = max(len(stored.certificate.mixers) for stored in trials)
    columns = min(len(parts), 2) if deepest <= _MOST_BLOCKS_SIDE_BY_SIDE else 1
    figure = Figure()
    grid = figure.add_gridspec(math.ceil(len(parts) / columns), columns, wspace=0.04)
    width = _width(deepest, columns)
    heights = []
    for index, (stored, name) in enumerate(parts):
        axes = figure.add_subplot(grid[index])
        rows = _draw_trial(axes, stored, hops)
        title = _title(stored, name, hops, letters=int(15 * (width / columns - _LABEL_INCHES)))
        axes.set_title(title, loc="left", fontsize=9, linespacing=1.35)
        heights.append(_INCHES_PER_ROW * (rows + title.count("\n") + 2))
    row_heights = [max(heights[start:][:columns]) for start in range(0, len(parts), columns)]
    grid.set_height_ratios(row_heights)
    figure.set_size_inches(width, sum(row_heights))
    return figure


def _each_algorithm(stored: StoredTrial) -> list[tuple[StoredTrial, str]]:
    """The trial and its name, or if its subsets disagree, a copy with the certificate of each."""
    name = trial_label(stored)
    return [
        (dataclasses.replace(stored, certificate=part), f"{name}, where {subset_label(subset)}")
        for subset, part in stored.certificate.algorithms.items()
    ] or [(stored, f"{name}: accuracy {tables.figure(stored.score('test'))}")]


def _width(blocks: int, columns: int) -> float:
    """In inches. Blocks that have words in them get the room for those, even beyond a page."""
    if blocks > _MOST_BLOCKS_PRINTED:
        return _PAGE_INCHES
    panel = _LABEL_INCHES + _INCHES_PER_BLOCK * (blocks + 1)
    return columns * max(panel, _PAGE_INCHES / 2)


def _name_lines(mixer: str) -> list[str]:
    """Up to two lines that fit a block.

    >>> _name_lines("forgetting_attention")
    ['forgetting_', 'attention']
    """
    words = mixer.replace("_", "_ ") if len(mixer) > _LETTERS_PER_BLOCK else mixer
    lines = textwrap.wrap(words, _LETTERS_PER_BLOCK, max_lines=2, placeholder="…")
    return [line.replace("_ ", "_") for line in lines]


def _title(stored: StoredTrial, name: str, hops: int | None, letters: int) -> str:
    heading = wrapped(name, letters)
    if not stored.solved:
        return f"{heading}\nUnsolved, so these scores say little."
    if hops not in (None, *stored.certificate.hop_counts[-1:]):
        return f"{heading}\nThe program at {hops} hop{'s' * (hops != 1)}."
    return f"{heading}\n{textwrap.fill(certificate_text.sentence(stored.certificate), letters)}"


def _draw_trial(axes: Axes, stored: StoredTrial, hops: int | None) -> float:
    """Returns how many rows it takes."""
    certificate, blocks = stored.certificate, len(stored.certificate.mixers)
    if hops is None and certificate.hop_counts:
        hops = certificate.hop_counts[-1]
    panel = _Panel(axes, stored)
    panel.draw_blocks(hops if stored.solved else None, stored.solved)
    panel.draw_binding()
    panel.draw_store()
    if hops is not None:
        panel.draw_program(hops)
    panel.draw_hop()
    axes.set(xlim=(-0.5, blocks + 0.5), ylim=(panel.row - 0.4, 0), xticks=[])
    axes.set_yticks(list(panel.labels), list(panel.labels.values()), fontsize=8)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return panel.row


class _Panel:
    """Draws one trial from the top down. `row` is the middle of the next free row."""

    def __init__(self, axes: Axes, stored: StoredTrial) -> None:
        self.axes, self.stored, self.certificate = axes, stored, stored.certificate
        self.blocks = len(self.certificate.mixers)
        self.row = 0.0
        self.labels: dict[float, str] = {}

    def draw_blocks(self, hops: int | None, solved: bool) -> None:
        """The residual stream as a line, and on it a box for each block that says what it does."""
        gains = {} if hops is None else certificate_text.gains(self.certificate, hops)
        names = [_name_lines(mixer) for mixer in self.certificate.mixers]
        top, height = 0.1, _BOX_ROWS + _ROWS_PER_LINE * (max(map(len, names)) - 1)
        middle, bottom = top + height / 2, top + height
        self.axes.plot([-0.3, self.blocks + 0.3], [middle, middle], color="#888888", zorder=0)
        inputs = range(self.blocks + 1)
        self.axes.plot(inputs, [middle] * len(inputs), "o", color="#555555", ms=3)
        for block, name in enumerate(names):
            deeds = ["binds"] if solved and block == self.certificate.binding_block else []
            deeds += [f"→ {gains[block]}"] if block in gains else []
            box = Rectangle(
                (block + 0.07, top), _CELL_WIDTH, height, facecolor="#f2f2f2", edgecolor="#888888"
            )
            self.axes.add_patch(box)
            if self.blocks > _MOST_BLOCKS_PRINTED:
                self._text(block + 0.5, middle, str(block), fontsize=6)
                continue
            label = "\n".join([f"block {block}", *name])
            self._text(block + 0.5, top + 0.2, label, va="top", fontsize=6.5, color="#555555")
            self._text(block + 0.5, bottom - 0.68, "\n".join(deeds), fontsize=7, weight="bold")
        self.row = bottom + 0.7

    def draw_binding(self) -> None:
        """A row at the blocks' inputs, and one inside the blocks. The last cell is all at once."""
        if not self.certificate.select("binding"):
            return
        tokens = self.certificate.binding_tokens
        where = "the rest of the record" if tokens == "anchors" else "any unedited token"
        self._heading("binding", f"answer restored from {where}")
        for hypothesis, label in _BINDING_ROWS.items():
            for score in self.certificate.select("binding", hypothesis=hypothesis, tokens=tokens):
                if score["block"] != ALL_BLOCKS:
                    self._cell(score["block"] + 0.5 * (hypothesis == "in_mixer"), score)
                elif self.blocks <= _MOST_BLOCKS_PRINTED:
                    together = f"all: {tables.figure(score['score'], 2)}"
                    self._text(self.blocks + 0.48, self.row, together, ha="right", fontsize=6.5)
            self._end_row(label)

    def draw_store(self) -> None:
        """For each edit, a bar that the cache and the state share."""
        if not (shares := self.certificate.select("store", hypothesis="cache")):
            return
        self._heading("store", "where each edit reaches the query from")
        start, length = -_CELL_WIDTH / 2, self.blocks + _CELL_WIDTH
        for score in shares:
            share = min(max(score["score"], 0), 1)
            spans = {"cache": (0, share), "state": (share, 1 - share)} if score["count"] else {}
            for store, (before, part) in spans.items():
                left = start + before * length
                colour = _STORE_COLOURS[store]
                self.axes.barh(self.row, part * length, 0.86, left, color=colour, alpha=0.6)
                if part >= 0.2:
                    self._text(left + part * length / 2, self.row, f"{store} {part:.2f}")
            if not spans:
                self._text(self.blocks / 2, self.row, "no pair was kept", color="#555555")
            self._end_row(edit_label(self.stored, score["edit"]))

    def draw_program(self, hops: int) -> None:
        """A row for each hypothesis, with a frame round the one that fits each block's input."""
        scores: Sequence[Score] = self.certificate.select("program", hops=hops)
        self._heading("program", f"what the query holds; chance {scores[0]['chance']:.2f}", hops)
        stages = self.certificate.stages(hops)
        for hypothesis in dict.fromkeys(score["hypothesis"] for score in scores):
            for score in self.certificate.select("program", hops=hops, hypothesis=hypothesis):
                self._cell(score["block"], score, framed=stages[score["block"]] == hypothesis)
            self._end_row(certificate_text.stage_label(hypothesis).removeprefix("the "))

    def draw_hop(self) -> None:
        """One cell, for the edit that a later record of the path restores the most of."""
        best = self.certificate.best("hop_in", "document")
        if best and self.stored.answers["hop_in"] != "query":
            self._heading("hop_in", "answer restored from a later record of the path")
            self._cell(0, best)
            self._end_row("all blocks at once")

    def _heading(self, measurement: str, unit: str, hops: int | None = None) -> None:
        is_column = hops is None or hops == self.certificate.hop_counts[-1]
        answer = self.stored.answers[measurement] if is_column else ""
        text = f"{measurement}: {answer}" if answer else measurement
        left = self.axes.text(-0.43, self.row + 0.1, text, va="center", fontsize=8, weight="bold")
        style: dict[str, Any] = {"fontsize": 7, "color": "#555555"}
        self.axes.annotate(f"   {unit}", (1, 0.5), xycoords=left, va="center", **style)
        self.row += 1

    def _cell(self, x: float, score: Score, framed: bool = False) -> None:
        value = score["score"]
        shade = "#cccccc" if math.isnan(value) else colormaps["Blues"](0.04 + 0.8 * max(value, 0))
        corner = x - _CELL_WIDTH / 2, self.row - 0.43
        frame = "black" if framed else "none"
        self.axes.add_patch(Rectangle(corner, _CELL_WIDTH, 0.86, facecolor=shade, edgecolor=frame))
        if abs(value) >= 0.05 and self.blocks <= _MOST_BLOCKS_PRINTED:
            self._text(x, self.row, f"{value:.2f}", color="white" if value > 0.6 else "black")

    def _text(self, x: float, y: float, text: str, **style: Any) -> None:
        style = {"ha": "center", "va": "center", "fontsize": 7, **style}
        self.axes.text(x, y, text, **style)

    def _end_row(self, label: str) -> None:
        self.labels[self.row] = label
        self.row += 1
