"""How the fast path cuts up its work, to stay within a memory budget."""

from __future__ import annotations

import dataclasses
from functools import lru_cache

import jax

from atrpp_jax import devices
from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.patcher import tokens_per_call
from atrpp_jax.interventions.sites import SiteSwaps
from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone

_TOKENS_PER_START = 12
_TOKENS_PER_START_ON_ACCELERATORS = 128  # Each start is two more compilations.
_MOST_STARTS = 8
SHORT_ROW = 48  # Below this, compiling for another start takes longer than it saves.
FEW_PATCHES = 8  # So it does for up to this many patches of each pair, on rows of any length.
_MOST_PAIRS = 32
_BYTES = 4


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Where patches may start, and how much is done at once."""

    starts: tuple[int, ...]
    pairs: int  # Traced at once.
    tokens: int  # In one call.

    def rows(self, suffix: int) -> int:
        """How many patches of this many tokens make one call."""
        return devices.shareable(self.tokens // suffix)


def sizes_for(model: Backbone, site: SiteSwaps, time: int, patches: int, memory_gb: float) -> Sizes:
    """For that many patches of each pair."""
    return choose_sizes(model, time, memory_gb, site.size, patches <= FEW_PATCHES)


@lru_cache(maxsize=64)
def choose_sizes(
    model: Backbone, time: int, memory_gb: float, site_size: int = 0, has_few_patches: bool = False
) -> Sizes:
    """A third of the budget holds traces and a third the calls. The rest is for compiled code.

    `site_size` is the numbers that the patched site holds for each token.
    """
    config, on_cpu = model.config, jax.default_backend() == "cpu"
    count = jax.local_device_count()
    share = memory_gb * 2**30 / 3 / (count if on_cpu else 1)  # CPU devices share one memory.
    state = costs.carry_size(model, time)
    per_token = _BYTES * (
        costs.activations_per_token(model, time) + 2 * state / config.layers / time
    )

    apart = _TOKENS_PER_START if on_cpu else _TOKENS_PER_START_ON_ACCELERATORS
    most_starts = 1 if time < max(SHORT_ROW, apart) else min(time // apart, _MOST_STARTS)
    counts = range(1, most_starts + 1)
    for starts in counts if has_few_patches else reversed(counts):
        # Both runs keep each block's input and the site, and a carry at each later start.
        traced = config.width + max(config.width, site_size)
        kept = 2 * config.layers * time * traced + 2 * (starts - 1) * state
        pairs = int(share // (_BYTES * kept + time * per_token / starts))
        if pairs and time * per_token <= share:
            return Sizes(
                starts=tuple(index * time // starts for index in range(starts)),
                pairs=2 ** (min(pairs, _MOST_PAIRS).bit_length() - 1),
                tokens=count * int(min(tokens_per_call(), share / per_token / 3)),
            )
    needed = memory_gb * (_BYTES * kept + time * per_token) / share
    raise bad_value(
        "signature.memory_gb", memory_gb, f"one pair needs more; use {needed * 1.1:.2g}"
    )
