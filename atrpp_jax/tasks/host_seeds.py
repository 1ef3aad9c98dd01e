"""Seeds every source of chance that plain Python code is likely to draw from."""

from __future__ import annotations

import contextlib
import random
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np


@contextlib.contextmanager
def seeded(
    entropy: Sequence[int], scopes: Iterable[Mapping[str, Any]] = ()
) -> Iterator[np.random.Generator]:
    """Gives a new generator. What the block draws, from it or elsewhere, follows from `entropy`.

    The global generators of NumPy, Python and PyTorch are seeded, as are any in the `scopes`. Each
    gets a stream of its own, and is afterwards put back as it was.

    >>> def draw():
    ...     with seeded([1, 2]) as rng:
    ...         return rng.random(), np.random.rand(), random.random()
    >>> draw() == draw(), len(set(draw()))
    (True, 3)
    """
    kinds: Any = (np.random.Generator, np.random.RandomState, random.Random)
    generators = {"global numpy": np.random, "global python": random}
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
        generators["global torch"] = torch.default_generator
    for scope in scopes:
        generators |= {name: item for name, item in scope.items() if isinstance(item, kinds)}

    with contextlib.ExitStack() as afterwards:
        for name, generator in generators.items():
            # By its name, so that one more generator changes no other's draws.
            stream = np.random.SeedSequence(entropy, spawn_key=[zlib.crc32(name.encode())])
            afterwards.callback(_seed(generator, stream.generate_state(4)))
        yield np.random.default_rng(entropy)


def _seed(generator: Any, words: np.ndarray) -> Callable[[], object]:
    """Seeds it, and returns what puts it back."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        undo = partial(setattr, bits, "state", bits.state)
        bits.state = type(bits)(words).state
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        undo = partial(generator.set_state, generator.get_state(legacy=False))
        generator.seed(words)
    elif isinstance(generator, random.SystemRandom):  # It cannot be seeded.
        undo = partial(generator.seed)
    elif generator is random or isinstance(generator, random.Random):
        undo = partial(generator.setstate, generator.getstate())
        generator.seed(words.tobytes())
    else:
        undo = partial(generator.set_state, generator.get_state())
        generator.manual_seed(int(words[0]))
    return undo
