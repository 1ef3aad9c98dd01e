"""The stages of a recipe: each form that training examples take, as hints fade and rungs pass.

A sampler takes any rate of hints. Stored data holds rows for a few rates, so there the hints fall
in `HINT_LEVELS` equal drops.
"""

from __future__ import annotations

from typing import NamedTuple

from atrpp_jax.tasks.curriculum import CurriculumConfig

HINT_LEVELS = 5

_NEVER = 2**31 - 1


class Stage(NamedTuple):
    """A rung, from 0, and how many of the `HINT_LEVELS` are left."""

    rung: int = 0
    hint_level: int = 0


PLAIN = Stage()  # The only stage of a recipe without hints or rungs.


def hint_level(curriculum: CurriculumConfig, curriculum_step: int) -> int:
    """The share of the hints that is left, in levels and rounded up.

    >>> [hint_level(CurriculumConfig(fade_steps=250), step) for step in (0, 49, 50, 249, 250)]
    [5, 5, 4, 1, 0]
    """
    if not curriculum.hints_last(curriculum_step):
        return 0
    return HINT_LEVELS - HINT_LEVELS * int(curriculum_step) // int(curriculum.fade_steps)


def end_of_level(curriculum: CurriculumConfig, level: int) -> int:
    """The first step of the curriculum that has fewer hints.

    >>> [end_of_level(CurriculumConfig(fade_steps=12), level) for level in (5, 4, 1)]
    [3, 5, 12]
    """
    fade_steps = int(curriculum.fade_steps)
    return fade_steps - (level - 1) * fade_steps // HINT_LEVELS if level else _NEVER
