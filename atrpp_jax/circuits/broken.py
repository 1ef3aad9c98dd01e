"""Circuits that each fail in one known way, against which the diagnosis is checked."""

from __future__ import annotations

import dataclasses

from atrpp_jax.circuits.abilities import read_by_key
from atrpp_jax.circuits.blueprint import Circuit, Language
from atrpp_jax.circuits.pointer_jumping import pointer_jumping
from atrpp_jax.models.config import CircuitConfig


def short_sighted(language: Language, config: CircuitConfig) -> Circuit:
    """`pointer_jumping`, in which each token sees only a quarter of the longest row."""
    circuit = pointer_jumping(language, config)
    windowed = dataclasses.replace(circuit.config, name="window", radius=language.length // 4)
    return circuit._replace(config=windowed)


def soft_attention(language: Language, config: CircuitConfig) -> Circuit:
    """`latest_write` with a small margin, as in Liu et al. (2023).

    The latest write to the key has the highest score, but a few older ones together outweigh it.
    """
    return read_by_key(language, config, "soft_attention", recency=0.02, per_bit=32.0)


def wrong_argmax(language: Language, config: CircuitConfig) -> Circuit:
    """`latest_write` whose bias towards recent tokens outweighs the key, as in Liu et al. (2023).

    A wrong bit of the key costs as much as two tokens of distance, so a much later write wins.
    """
    return read_by_key(language, config, "wrong_argmax", recency=8.0, per_bit=16.0)
