"""Plots. Each returns a matplotlib figure: call `savefig("name.pdf")` on it."""

from atrpp_jax.analysis.plots.accuracy import accuracy_by_split, learning_curves
from atrpp_jax.analysis.plots.breakdowns import (
    accuracy_by_hops,
    accuracy_under_shift,
    length_extrapolation,
)
from atrpp_jax.analysis.plots.by_hand import heads, over_training
from atrpp_jax.analysis.plots.certificates import certificate
from atrpp_jax.analysis.plots.depths import least_depth
from atrpp_jax.analysis.plots.diagnoses import diagnosis
from atrpp_jax.analysis.plots.example import attention, example
from atrpp_jax.analysis.plots.frontiers import frontier_against
from atrpp_jax.analysis.plots.heatmaps import attribution
from atrpp_jax.analysis.plots.ladders import ladder
from atrpp_jax.analysis.plots.machines import machine
from atrpp_jax.analysis.plots.signatures import generalisation, signatures, similarity
from atrpp_jax.analysis.plots.sweeps import accuracy_against, accuracy_grid
from atrpp_jax.analysis.plots.tails import flipflop_errors

__all__ = [
    "accuracy_against",
    "accuracy_by_hops",
    "accuracy_by_split",
    "accuracy_grid",
    "accuracy_under_shift",
    "attention",
    "attribution",
    "certificate",
    "diagnosis",
    "example",
    "flipflop_errors",
    "frontier_against",
    "generalisation",
    "heads",
    "ladder",
    "learning_curves",
    "least_depth",
    "length_extrapolation",
    "machine",
    "over_training",
    "signatures",
    "similarity",
]
