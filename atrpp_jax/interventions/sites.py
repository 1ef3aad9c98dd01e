"""A site is a tap with a name. This goes from a name to the taps that a patcher must swap.

A name is that of a `Site` module, such as `keys`, or `state` for the mixer's carry. One head of a
site is `keys.head_0`. The heads of the site `heads`, which are their outputs, are just `head_0`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from atrpp_jax.errors import InputError, bad_value, choose_from
from atrpp_jax.interventions.pairs import Masks
from atrpp_jax.interventions.taps import Tap, find_taps, why_not_patchable
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.block import Block
from atrpp_jax.models.registry import is_own

# The sites of the block itself, and what a mixer's own sites must therefore not be called.
_TAKEN = ("block_input", "mixer_input", "mixer_output", "mlp_output", "state")
_TRACED_LENGTH = 5


class Swap(NamedTuple):
    """A site's output, replaced at the masked positions by its output in a reference run."""

    site: Tap  # Its path is within the block.
    from_clean: bool = True


class SiteSwaps(NamedTuple):
    """How one named site is patched, throughout a model."""

    by_layer: tuple[tuple[Swap, ...], ...]  # Empty in a layer that lacks the site.
    head: int | None = None
    is_state: bool = False

    def covered(self, masks: Masks) -> Masks:
        """The positions at which the swaps act: for a state, all up to the masked one."""
        return np.logical_or.accumulate(masks[..., ::-1], -1)[..., ::-1] if self.is_state else masks

    @property
    def size(self) -> int:
        """The most numbers that it holds for one token in one layer."""
        return max(site.heads * site.channels for swaps in self.by_layer for site, _ in swaps)


@lru_cache(maxsize=256)
def sites_in(block: Block) -> dict[str, Tap]:
    """By name, in the order in which the block reaches them. Some may have a `problem`."""

    def apply(params: Any, x: Any) -> Any:
        return block.apply({"params": params}, x)

    row = jax.ShapeDtypeStruct((1, _TRACED_LENGTH, block.config.width), jnp.float32)
    variables = jax.eval_shape(lambda x: block.init(jax.random.key(0), x), row)
    taps = find_taps(apply, nn.meta.unbox(variables["params"]), row)
    sites = {}
    for tap in taps:
        if tap.is_site:
            problem = why_not_patchable([other for other in taps if other.path == tap.path])
            sites[_name(tap.path)] = tap._replace(problem=problem or _misuse(block, tap))
    return sites


def _misuse(block: Block, site: Tap) -> str:
    if site.place:
        return "it is given no single array; give each array a site"
    if not site.is_used and is_own(block.mixer):
        return "its result is not used, so a patch would do nothing; write x = Site(name=...)(x)"
    return ""


def _name(path: str) -> str:
    """`mixer/keys` is `keys`, `mixer/inner/keys` is `inner.keys`, and so on."""
    short = path.removeprefix("mixer/").replace("local/mixer/", "local/")
    return (path if short in _TAKEN else short).replace("/", ".")


def residual_site(path: str, width: int) -> Tap:
    """One of the block's own sites, which are `[batch, time, width]` and so need no tracing."""
    return Tap(path, (1, _TRACED_LENGTH, width), token_axis=1, is_site=True)


def _state_swaps(width: int) -> tuple[Swap, Swap]:
    """The carry after token t is a function of the mixer's inputs up to t.

    So feeding it the clean inputs that far, while keeping its corrupted outputs that far, replaces
    exactly the carry.
    """
    inputs, outputs = residual_site("mixer_input", width), residual_site("mixer_output", width)
    return Swap(inputs), Swap(outputs, from_clean=False)


def site_names(model: Backbone) -> list[str]:
    """Every site that can be patched in some layer."""
    names = [
        name
        for block in model.detached_blocks
        for name, site in sites_in(block).items()
        if not site.problem
    ]
    return [*dict.fromkeys(names), "state"]


def expand_sites(model: Backbone, names: Sequence[str]) -> list[str]:
    """Those that the model has, with `heads` and `keys.heads` as one name for each head."""
    expanded = []
    for name in names:
        site = name.removesuffix(".heads")
        if name == "heads" or (name != site and not _found(model, name)):
            heads = max(map(_named_heads, _found(model, site)), default=0)
            expanded += [head_name(site, head) for head in range(heads)]
            if any(found.problem for found in _found(model, site)):
                expanded.append(site)  # So that `find_swaps` says what is wrong with it.
        elif has_site(model, name):
            expanded.append(name)
    return list(dict.fromkeys(expanded))


def head_name(site: str, head: int) -> str:
    """The name of one head of a site."""
    return f"head_{head}" if site == "heads" else f"{site}.head_{head}"


def find_swaps(model: Backbone, name: str, masks: Masks | None = None) -> SiteSwaps:
    """Refuses a site that no layer has, or that cannot be patched."""
    layers, width = model.config.layers, model.config.width
    if name == "block_input":  # Every signature needs it, so it is known without tracing.
        return SiteSwaps(((Swap(residual_site(name, width)),),) * layers)
    if name == "state":
        if masks is not None and masks.sum(-1).max() > 1:
            remedy = "a state is patched at one step; give masks of one position"
            raise bad_value("site", name, remedy)
        return SiteSwaps((_state_swaps(width),) * layers, is_state=True)
    if not isinstance(name, str) or not has_site(model, name):
        raise no_such_site("site", name, [model])

    site_name, head = _site_and_head(model, name)
    by_layer: list[tuple[Swap, ...]] = []
    for block in model.detached_blocks:
        site = sites_in(block).get(site_name)
        if site and site.problem:
            raise bad_value("site", name, site.problem)
        if site and (head is None or head < _named_heads(site)):
            by_layer.append((Swap(site),))
        else:
            by_layer.append(())
    return SiteSwaps(tuple(by_layer), head)


def no_such_site(field: str, name: str, models: Sequence[Backbone]) -> InputError:
    """The error for a name that none of these models has."""
    site, _ = _site_and_head(models[0], str(name).removesuffix(".heads"))
    if found := [found for model in models for found in _found(model, site)]:
        heads = max(map(_named_heads, found))
        remedy = f"has heads 0 to {heads - 1}; use one" if heads else "has no heads; patch it whole"
        return bad_value(field, name, f"the site {site} {remedy}")
    valid = dict.fromkeys(name for model in models for name in site_names(model))
    owners = " or ".join(dict.fromkeys(model.config.name for model in models))
    return bad_value(field, name, f"{owners} has no such site; {choose_from(site, valid)}")


def _site_and_head(model: Backbone, name: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(?:(.+)\.)?head_(\d+)", name)
    if not match or _found(model, name):
        return name, None
    return match[1] or "heads", int(match[2])


def has_site(model: Backbone, name: str) -> bool:
    """Whether any layer has a site, or a head of one, with that name."""
    if name in ("block_input", "state"):
        return True
    site, head = _site_and_head(model, name)
    return any(
        head is None or found.problem or head < _named_heads(found) for found in _found(model, site)
    )


def _named_heads(site: Tap) -> int:
    return site.heads if site.has_heads else 0


def _found(model: Backbone, name: str) -> list[Tap]:
    in_blocks = [sites_in(block) for block in dict.fromkeys(model.detached_blocks)]
    return [sites[name] for sites in in_blocks if name in sites]
