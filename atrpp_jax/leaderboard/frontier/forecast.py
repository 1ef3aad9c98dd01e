"""Does the certificate on the easy task tell how high an architecture will climb?

Each entry is predicted by a ridge regression on all the others. Only seeds that solved the easy
task count, since no other has a certificate.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from atrpp_jax.analysis import inference
from atrpp_jax.leaderboard.frontier import parts
from atrpp_jax.leaderboard.frontier.parts import Entry
from atrpp_jax.leaderboard.frontier.standings import chosen_runs, rungs_climbed

# How the names of the components that each predictor reads begin.
_PREDICTORS = {"the certificate": ("binding_", "store_", "program_"), "all of Sig": ("",)}


def forecasts(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """For each ladder and predictor, its error in rungs beside that of accuracy on the easy task.

    Empty if too few entries solve that task.
    """
    owners, runs = [], []
    for number, entry in enumerate(entries):
        for run in entry[parts.EASY]["runs"]:
            if run["solved"]:
                owners.append(number)
                runs.append(run)
    if len(set(owners)) < inference.FEWEST_ARCHITECTURES:
        return []

    components = sorted({name for run in runs for name in run["signature"]})
    accuracy = np.array([run["accuracy"] for run in runs])
    rows = []
    for ladder in parts.LADDERS:
        heights = np.array([_mean_rungs(entries[owner], ladder) for owner in owners])
        for predictor, prefixes in _PREDICTORS.items():
            used = [name for name in components if name.startswith(prefixes)]
            # A component that is undefined is None in an entry, and becomes NaN here.
            scores = np.array(
                [[run["signature"].get(name) for name in used] for run in runs], float
            )
            errors = inference.compare_predictors(scores, accuracy, heights, np.array(owners))
            rows.append({"ladder": ladder, "predictor": predictor, **errors})
    return rows


def _mean_rungs(entry: Entry, ladder: str) -> float:
    return statistics.mean(rungs_climbed(run) for run in chosen_runs(entry, ladder))
