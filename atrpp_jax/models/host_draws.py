"""Notices code that draws random numbers from NumPy, Python or PyTorch while JAX traces it.

Such a draw is made once and becomes a constant of the program. So `np.random.rand() < 0.1` holds
for every example or for none, and two traces nearly always agree. What gives it away is the
generator, whose state moves.
"""

from __future__ import annotations

import gc
import inspect
import os
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from atrpp_jax.models import programs


def draws_while_traced(trace: Callable[[], object]) -> bool:
    """Whether `trace` moves a generator that outlives it, or calls `default_rng` with no seed.

    Call `trace` once before this, so that tables which are made on first use are there already.
    """
    generators, unseeded = _live_generators(), []

    def entropy(size: int) -> bytes:
        # RandomState asks for entropy even when it is given a seed, so its caller is let pass.
        names = inspect.stack(0)[2].frame.f_code.co_names
        unseeded.append("default_rng" in names and "RandomState" not in names)
        return os.urandom(size)

    before = _states(generators)
    with programs.traced_afresh(), mock.patch.object(random, "_urandom", entropy):
        trace()
    return any(unseeded) or _states(generators) != before


def _live_generators() -> list[Any]:
    kinds = {random.Random, np.random.RandomState, *np.random.BitGenerator.__subclasses__()}
    return [value for value in gc.get_objects() if type(value) in kinds]


def _states(generators: list[Any]) -> list[bytes]:
    states = [pickle.dumps(generator) for generator in generators]
    if torch := sys.modules.get("torch"):
        states.append(torch.get_rng_state().numpy().tobytes())
    return states
