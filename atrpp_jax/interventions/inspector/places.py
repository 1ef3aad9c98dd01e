"""From the places that a user names to the taps and carry arrays that a run must replace."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.interventions.carries import carry_arrays
from atrpp_jax.interventions.inspector.at import At, chosen_among, position_mask
from atrpp_jax.interventions.pairs import Pairs
from atrpp_jax.interventions.patcher import Patcher
from atrpp_jax.interventions.patches import Masked, Patch
from atrpp_jax.interventions.sites import find_swaps, has_site, no_such_site
from atrpp_jax.interventions.taps import Tap, taps_at
from atrpp_jax.models.backbone import Backbone


def taps_that_matter(of_module: Sequence[Tap]) -> list[Tap]:
    """Leaves out the arrays that the logits do not depend on, such as a mixer's carry."""
    return [tap for tap in of_module if tap.is_used] or list(of_module[:1])


@dataclasses.dataclass(frozen=True)
class Places:
    """The names that one model has, on rows of one length."""

    patcher: Patcher
    time: int

    @property
    def taps(self) -> list[Tap]:
        """All of them, in the order in which the model reaches them."""
        return self.patcher.taps(self.time)

    def backbone(self, purpose: str) -> Backbone:
        """The model, if it is one of this package's. Otherwise it refuses the purpose."""
        if not isinstance(self.patcher.module, Backbone):
            remedy = f"{purpose} needs the blocks of a model from load_model; use intervene"
            raise bad_value("model", type(self.patcher.module).__name__, remedy)
        return self.patcher.module

    def named(self, site: Any) -> tuple[dict[int | None, list[Tap]], int | None]:
        """The site's taps by layer, and its head if the name has one, as `head_0` does."""
        module = self.patcher.module
        if not isinstance(site, str):
            raise bad_value("site", site, "give a site's name, or a module's path")
        if not isinstance(module, Backbone):
            return {None: taps_at(self.taps, site.strip("/"), "site")}, None

        paths, head = dict.fromkeys(range(module.config.layers), site), None
        if has_site(module, site):
            swaps = find_swaps(module, site)
            paths = {layer: row[0].site.path for layer, row in enumerate(swaps.by_layer) if row}
            head = swaps.head
        known = {tap.path for tap in self.taps}
        taps: dict[int | None, list[Tap]] = {
            layer: taps_at(self.taps, f"blocks_{layer}/{path}", "site")
            for layer, path in paths.items()
            if f"blocks_{layer}/{path}" in known
        }
        if taps:
            return taps, head
        if "/" not in site:
            raise no_such_site("site", site, [module])
        layers = [tap for tap in self.taps if tap.token_axis is not None and not tap.is_site]
        in_blocks = dict.fromkeys(filter(None, (tap.path.partition("/")[2] for tap in layers)))
        raise bad_value("site", site, f"no such module was called; {choose_from(site, in_blocks)}")

    def patches(self, field: str, given: Any, pairs: Pairs) -> list[Patch]:
        """One for each item of a list, which is an `At` or a list of those to patch at once."""
        items = given if isinstance(given, list | tuple) else [given]
        groups = [item if isinstance(item, list | tuple) else [item] for item in items]
        if not groups or not all(isinstance(at, At) for group in groups for at in group):
            remedy = "give an atrpp_jax.At, a list of them for one run each, or a list of lists"
            raise bad_value(field, given, remedy)
        return [self._patch(group, pairs) for group in groups]

    def _carried(self, states: Sequence[At], cut: int) -> set[int]:
        """The arrays that these stand for, by their index in the carry after `cut` tokens."""
        arrays = carry_arrays(self.backbone("the site state"), cut)
        found = set()
        for at in states:
            layers = chosen_among("layer", at.layer, self.backbone("a layer").config.layers)
            held = {
                index: array
                for index, array in enumerate(arrays)
                if array.in_mixer and layers[array.layer]
            }
            part = f"{at.part}."
            wanted = {
                index
                for index, array in held.items()
                if at.part is None or f"{array.name}.".startswith(part)
            }
            if not wanted and at.part is not None:
                shapes = {f"{array.name} {list(array.shape)}": None for array in held.values()}
                raise bad_value("part", at.part, f"the carry has {', '.join(shapes) or 'none'}")
            found |= wanted
        return found

    def _patch(self, group: Sequence[At], pairs: Pairs) -> Patch:
        is_backbone = isinstance(self.patcher.module, Backbone)
        states = [at for at in group if is_backbone and at.site == "state"]
        masked = [part for at in group if at not in states for part in self._masked(at, pairs)]
        if not states:
            return Patch(masked)

        masks = np.stack([position_mask(at.positions, pairs) for at in states])
        if (masks.sum(-1) != 1).any() or (masks != masks[0]).any():
            remedy = "a state is replaced after one token; give each pair one, for all layers"
            raise bad_value("positions", states[-1].positions, remedy)
        if with_heads := [at for at in states if at.heads is not None]:
            raise bad_value("heads", with_heads[0].heads, "a state has no heads; choose a part")
        cut = masks[0].argmax(-1) + 1
        carried = {length: self._carried(states, length) for length in np.unique(cut).tolist()}
        # A carry that is replaced after the answer has no effect on it.
        return Patch(masked, np.where(cut <= pairs.position, cut, 0), carried)

    def _masked(self, at: At, pairs: Pairs) -> list[Masked]:
        by_layer, named_head = self.named(at.site)
        if at.part is not None:
            raise bad_value("part", at.part, "only the site state has parts; leave it out")
        if at.layer is not None:
            wanted = chosen_among("layer", at.layer, self.backbone("a layer").config.layers)
            if lacking := set(np.flatnonzero(wanted).tolist()) - by_layer.keys():
                remedy = f"it has no {at.site}; choose from {', '.join(map(str, by_layer))}"
                raise bad_value("layer", min(lacking), remedy)
            by_layer = {layer: taps for layer, taps in by_layer.items() if wanted[layer]}
        if named_head is not None and at.heads is not None:
            raise bad_value("heads", at.heads, f"{at.site} names its head; leave this out")

        positions, heads = position_mask(at.positions, pairs), at.heads
        masked = []
        for layer, taps in by_layer.items():
            for tap in taps_that_matter(taps):
                if heads is not None and not tap.has_heads:
                    where = "" if layer is None else f" in layer {layer}"
                    raise bad_value("heads", heads, f"{at.site} has none{where}; leave this out")
                chosen = chosen_among("heads", named_head if heads is None else heads, tap.heads)
                masked.append(Masked(tap, positions, chosen))
        return masked
