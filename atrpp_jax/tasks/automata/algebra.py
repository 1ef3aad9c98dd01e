"""The transformation semigroup of an automaton, and the simple groups inside it.

An automaton is solvable if all of those groups are cyclic. It then has a constant-depth shortcut.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Int

MAX_ELEMENTS = 20_000
MAX_CELLS = 30_000_000  # Elements times states.

_SIMPLE_GROUPS = {60: "A5", 168: "PSL(2,7)", 360: "A6", 504: "PSL(2,8)", 2520: "A7"}

Map = Int[np.ndarray, " states"]
Group = dict[bytes, Map]


def describe(table: Int[np.ndarray, "states inputs"]) -> dict[str, Any]:
    """Past the size limit, `size`, `solvable` and `groups` are None."""
    generators = np.unique(table.T, axis=0).astype(np.int16)
    commutative = all(np.array_equal(a[b], b[a]) for a, b in itertools.combinations(generators, 2))
    elements = _closure(generators, min(MAX_ELEMENTS, MAX_CELLS // len(table)))
    facts: dict[str, Any] = {
        "states": len(table),
        "inputs": table.shape[1],
        "commutative": commutative,
    }
    if elements is None:
        permutes = all(len(set(each)) == len(table) for each in generators.tolist())
        return {**facts, "size": None, "group": permutes or None, "solvable": None, "groups": None}
    maps = np.stack(list(elements.values()))
    idempotents = maps[(np.take_along_axis(maps, maps, 1) == maps).all(1)]
    groups = [_group_on(image, maps) for image in {tuple(np.unique(each)) for each in idempotents}]
    distinct = {frozenset(group): group for group in groups if len(group) > 1}.values()
    factors = sorted(
        {(len(group), _composition_factors(group)) for group in distinct}, reverse=True
    )
    return {
        **facts,
        "size": len(maps),
        "group": len(idempotents) == 1 and len(groups[0]) == len(maps),
        "solvable": all(name.startswith("C") for _, names in factors for name in names),
        "groups": [{"order": order, "factors": list(names)} for order, names in factors],
    }


def _closure(generators: Iterable[Map], limit: float = np.inf) -> Group | None:
    """Every product of one generator or more."""
    generators = list(generators)
    found = {each.tobytes(): each for each in generators}
    frontier = list(found.values())
    while frontier:
        stacked, frontier = np.stack(frontier), []
        for generator in generators:
            for element in generator[stacked]:
                if found.setdefault(element.tobytes(), element) is element:
                    frontier.append(element)
            if len(found) > limit:
                return None
    return found


def _group_on(image: tuple[int, ...], maps: np.ndarray) -> Group:
    """The maximal subgroup at an idempotent: how the maps that keep its image permute it."""
    place = np.full(maps.shape[1], -1, np.int16)
    place[list(image)] = np.arange(len(image))
    restricted = place[maps[:, list(image)]]
    permutes = (np.sort(restricted, 1) == np.arange(len(image))).all(1)
    return {each.tobytes(): each for each in restricted[permutes]}


def _generated(elements: Iterable[Map], generators: list[Map]) -> tuple[Group, list[Map]]:
    """The group that the elements and generators make, and a few that suffice to make it."""
    generators = list(generators)
    group = _closure(generators) or {}
    for element in elements:
        if element.tobytes() not in group:
            generators.append(element)
            group = _closure(generators) or {}
    return group, generators


def _composition_factors(group: Group) -> tuple[str, ...]:
    """Divides by a maximal normal subgroup, again and again."""
    orders = []
    while len(group) > 1:
        _, generators = _generated(group.values(), [])
        identity = np.sort(generators[0])
        normal, kept = _generated([identity], [])
        tried: set[bytes] = set()
        for name, element in group.items():
            if name not in tried and name not in normal:
                conjugates = _conjugates(element, generators)
                larger, more = _generated(conjugates.values(), kept)
                if len(larger) < len(group):
                    normal, kept = larger, more
                else:  # The rest of its coset would give the whole group too.
                    tried |= {element[each].tobytes() for each in normal.values()}
                tried |= conjugates.keys()
        orders.append(len(group) // len(normal))
        group = normal
    return tuple(_name(order) for order in sorted(orders))


def _conjugates(element: Map, generators: list[Map]) -> Group:
    pairs = [(each, np.argsort(each)) for each in generators]
    found, frontier = {element.tobytes(): element}, [element]
    for current in frontier:
        for generator, inverse in pairs:
            conjugate = generator[current[inverse]]
            if found.setdefault(conjugate.tobytes(), conjugate) is conjugate:
                frontier.append(conjugate)
    return found


def _name(order: int) -> str:
    is_prime = all(order % divisor for divisor in range(2, order))
    return f"C{order}" if is_prime else _SIMPLE_GROUPS.get(order, f"simple of order {order}")
