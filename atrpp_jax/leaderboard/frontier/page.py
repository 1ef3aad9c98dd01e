"""The page that ranks entries by their frontiers, and can place a user's among them."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from atrpp_jax import dotted
from atrpp_jax.analysis import inference, pages, plots
from atrpp_jax.analysis.plots.style import Figure
from atrpp_jax.analysis.results import Results
from atrpp_jax.leaderboard.frontier import parts
from atrpp_jax.leaderboard.frontier.forecast import forecasts
from atrpp_jax.leaderboard.frontier.parts import Entry
from atrpp_jax.leaderboard.frontier.plots import standings_figure
from atrpp_jax.leaderboard.frontier.standings import Standing, chosen_rate, chosen_runs, standings
from atrpp_jax.leaderboard.protocols import FRONTIER
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.running.resolve.trials import parse_trials

STATE_AT_RECORDS = 64  # A cache's size depends on the document, so all are compared on this rung.


def render_page(
    entries: Sequence[Entry],
    yours: Entry | None = None,
    your_results: Mapping[str, Results] | None = None,
) -> str:
    """One HTML page. `your_results` are the trials behind `yours`, by part, to be drawn too."""
    placed = standings(entries, yours)
    rows = [table_row(standing) for standing in placed]
    return pages.render(
        "frontier.html",
        title=f"{yours['name']} on {parts.NAME}" if yours else f"Leaderboard {parts.NAME}",
        protocol=FRONTIER,
        fingerprint=parts.FINGERPRINT,
        levels={ladder: parts.levels(ladder) for ladder in parts.LADDERS},
        state_at_records=STATE_AT_RECORDS,
        rows=rows,
        forecasts=forecasts(entries),
        picture=_image(standings_figure(placed)),
        summary=summary(placed) if yours else [],
        your_figures=_your_figures(your_results or {}),
    )


def table_row(standing: Standing) -> dict[str, Any]:
    """All that the page's tables show of one entry."""
    entry = standing.entry
    model = parse_trials(entry[parts.EASY]["config"])[0].model
    easy_runs = chosen_runs(entry, parts.EASY)
    state_sizes = dict(zip(parts.levels("load"), entry["load"]["state_sizes"], strict=True))
    return {
        "standing": standing,
        "has_own_code": bool(model.source),  # It may have a shipped mixer's name.
        "settings": _settings(model),
        "state_size": state_sizes[STATE_AT_RECORDS],
        "solved": f"{sum(run['solved'] for run in easy_runs)} of {len(easy_runs)}",
        "binding": standing.answers(parts.EASY, "binding"),
        "store": standing.answers(parts.EASY, "store"),
        "program": standing.answers(parts.EASY, "program"),
        "hop_program": standing.answers("hop", "program"),
        **{ladder: _ladder_cells(standing, ladder) for ladder in parts.LADDERS},
    }


def summary(placed: Sequence[Standing]) -> list[str]:
    """In sentences, where the entry that `is_yours` stands."""
    yours = next(standing for standing in placed if standing.is_yours)
    others = [standing.score.mean for standing in placed if not standing.is_yours]
    load, hop = (", ".join(map(str, yours.frontiers(ladder))) for ladder in parts.LADDERS)
    higher = sum(mean > yours.score.mean for mean in others)
    lower = sum(mean < yours.score.mean for mean in others)
    sentences = [
        f"The frontiers of {yours.name}, by seed: {load} records, and {hop} hops.",
        f"It climbs {yours.score.mean:.1f} rungs.",
    ]
    if others:
        sentences[-1] += f" That is below {higher} of the other entries, and above {lower}."
    if len(yours.passed("load")) < inference.FEWEST_SEEDS:
        sentences.append(
            "This is a first look, with one seed and one learning rate, where an entry has the "
            "best of three rates. Add --full before you cite it."
        )
    runs = [run for part in parts.PARTS for run in yours.entry[part]["runs"]]
    if count := sum(run["status"] == "failed" for run in runs):
        sentences.append(f"{count} of its trials failed, and count as passing nothing.")
    return sentences


def _ladder_cells(standing: Standing, ladder: str) -> dict[str, Any]:
    part = standing.entry[ladder]
    return {
        "frontiers": standing.frontiers(ladder),
        "rate": chosen_rate(standing.entry, ladder),
        "width": part["config"]["model"]["width"],
        "parameters": part["parameters"],
        "flops": statistics.mean(run["flops"] for run in chosen_runs(standing.entry, ladder)),
        "devices": part["versions"]["devices"],
    }


def _settings(model: ModelConfig) -> str:
    """The entrant's own choices, where they differ from the defaults."""
    defaults = dotted.flattened(dotted.result_fields(ModelConfig()))
    return ", ".join(
        f"{name}={value}"
        for name, value in dotted.flattened(dotted.result_fields(model)).items()
        if name not in ("name", "source", *parts.SIZE_FIELDS) and value != defaults.get(name)
    )


def _your_figures(by_part: Mapping[str, Results]) -> dict[str, str]:
    """By part, an image. A part that has nothing to draw is left out."""
    figures = {}
    for part, results in by_part.items():
        if part in parts.LADDERS and any(stored.rungs for stored in results):
            figures[part] = _image(plots.ladder(results))
        if part == parts.EASY and any(stored.solved and stored.certificate for stored in results):
            figures[part] = _image(plots.certificate(results))
    return figures


def _image(figure: Figure) -> str:
    return pages.image(pages.as_file(figure))
