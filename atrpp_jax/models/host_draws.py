"""Notices code that draws random numbers from NumPy, Python or PyTorch while JAX traces it.

Such a draw is made once and becomes a constant of the program. So `np.random.rand() < 0.1` holds
for every example or for none, and two traces nearly always agree. What gives it away is the
generator, whose state moves.
"""

from __future__ import annotations

import gc
import inspect
import linecache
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
    """Whether `trace` moves a generator that outlives it, or makes one that has no seed.

    Call `trace` once before this, so that tables which are made on first use are there already.
    """
    generators, unseeded, seed_python = _live_generators(), [], random.Random.seed

    def entropy(size: int) -> bytes:
        """NumPy asks for it in `RandomState(0)` too, so the call itself must say."""
        caller = inspect.stack(0)[2]
        names = caller.frame.f_code.co_names
        is_default_rng = "default_rng" in names and "RandomState" not in names
        unseeded.append(is_default_rng or _has_no_arguments(caller))
        return os.urandom(size)

    def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
        unseeded.append(a is None)
        seed_python(generator, a, version)

    before = _states(generators)
    with (
        programs.traced_afresh(),
        mock.patch.object(random, "_urandom", entropy),
        mock.patch.object(random.Random, "seed", seed),
    ):
        trace()
    return any(unseeded) or _states(generators) != before


def _has_no_arguments(call: inspect.FrameInfo) -> bool:
    end = call.positions
    line = linecache.getline(call.filename, (end and end.end_lineno) or 0)
    return line.encode()[: end and end.end_col_offset].endswith(b"()")


def _live_generators() -> list[Any]:
    kinds = {random.Random, np.random.RandomState, *np.random.BitGenerator.__subclasses__()}
    return [value for value in gc.get_objects() if type(value) in kinds]


def _states(generators: list[Any]) -> list[bytes]:
    # After `gc.freeze()`, the collector no longer lists the two global generators.
    global_ones = [random.getstate(), np.random.get_state()]
    states = [pickle.dumps(generator) for generator in generators + global_ones]
    if torch := sys.modules.get("torch"):
        states.append(torch.get_rng_state().numpy().tobytes())
    return states
