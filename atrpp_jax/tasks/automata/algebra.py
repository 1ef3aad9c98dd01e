"""The transformation semigroup of an automaton, and the simple groups inside it.

An automaton is solvable if all of those groups are cyclic. It then has a constant-depth shortcut.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

MAX_ELEMENTS = 20_000
MAX_CELLS = 30_000_000  # Elements times states.

_SIMPLE_GROUPS = {60: "A5", 168: "PSL(2,7)", 360: "A6", 504: "PSL(2,8)", 2520: "A7"}

Map = Int[np.ndarray, " states"]  # Where each state goes. `b[a]` is the map "first a, then b".
Group = dict[bytes, Map]  # A set of maps, each under its bytes, since an array has no hash.


def describe(table: Int[np.ndarray, "states inputs"]) -> dict[str, Any]:
    """Facts about the semigroup of a transition table: all the maps that its inputs compose to.

    `size` counts those maps, and `group` says whether they form a group. `groups` lists the
    maximal subgroups, each with its order and its composition factors. Past the size limit,
    `size`, `solvable` and `groups` are None.
    """
    states, inputs = table.shape
    generators = np.unique(table.T, axis=0).astype(np.int16)
    commutative = all(np.array_equal(a[b], b[a]) for a, b in itertools.combinations(generators, 2))
    facts: dict[str, Any] = {"states": states, "inputs": inputs, "commutative": commutative}
    elements = semigroup(generators)
    if elements is None:
        # Permutations always make a group. Other maps may or may not.
        all_permute = all(len(set(generator)) == states for generator in generators.tolist())
        is_group = True if all_permute else None
        return {**facts, "size": None, "group": is_group, "solvable": None, "groups": None}

    maps = np.stack(list(elements.values()))
    applied_twice = np.take_along_axis(maps, maps, 1)
    idempotents = maps[(applied_twice == maps).all(1)]
    images = {tuple(np.unique(idempotent)) for idempotent in idempotents}
    groups = [_group_on(image, maps) for image in images]
    distinct = {frozenset(group): group for group in groups if len(group) > 1}
    orders_and_factors = {(len(group), _composition_factors(group)) for group in distinct.values()}
    largest_first = sorted(orders_and_factors, reverse=True)
    return {
        **facts,
        "size": len(maps),
        "group": len(idempotents) == 1 and len(groups[0]) == len(maps),
        "solvable": all(name.startswith("C") for _, factors in largest_first for name in factors),
        "groups": [{"order": order, "factors": list(factors)} for order, factors in largest_first],
    }


def semigroup(generators: Sequence[Any] | np.ndarray) -> Group | None:
    """All the maps that these compose to, or None past the size limit."""
    maps = np.asarray(generators, np.int16)
    return _closure(maps, limit=min(MAX_ELEMENTS, MAX_CELLS // maps.shape[1]))


def describe_group(permutations: Sequence[Any]) -> dict[str, Any] | None:
    """The order and composition factors of the group that they make. None past the size limit."""
    group = semigroup(permutations)
    if group is None:
        return None
    return {"order": len(group), "factors": list(_composition_factors(group))}


def derived_series(group: Group) -> list[Group]:
    """The group, the subgroup that its commutators make, that one's, and so on while they shrink.

    Each quotient of neighbours is commutative. A group is solvable if the last is the identity.
    """
    series = [group]
    while True:
        _, generators = _generated(series[-1].values(), [])
        commutators = [b[a[np.argsort(b)[np.argsort(a)]]] for a in generators for b in generators]
        conjugates = [_conjugates(commutator, generators).values() for commutator in commutators]
        subgroup, _ = _generated(itertools.chain(*conjugates), [])
        if len(subgroup) == len(series[-1]):
            return series
        series.append(subgroup)


def _closure(generators: Iterable[Map], limit: float = np.inf) -> Group | None:
    """Every product of one generator or more, or None if there are more than `limit`."""
    generators = list(generators)
    found = {generator.tobytes(): generator for generator in generators}
    frontier = list(found.values())
    while frontier:
        newest = np.stack(frontier)
        frontier = []
        for generator in generators:
            for product in generator[newest]:
                key = product.tobytes()
                if key not in found:
                    found[key] = product
                    frontier.append(product)
            if len(found) > limit:
                return None
    return found


def _group_on(image: tuple[int, ...], maps: np.ndarray) -> Group:
    """The maximal subgroup at an idempotent: how the maps that keep its image permute it."""
    place = np.full(maps.shape[1], -1, np.int16)
    place[list(image)] = np.arange(len(image))
    restricted = place[maps[:, list(image)]]
    permutes = (np.sort(restricted, 1) == np.arange(len(image))).all(1)
    return {permutation.tobytes(): permutation for permutation in restricted[permutes]}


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
    """The names of the simple groups that a group is built from, smallest first."""
    orders = []
    while len(group) > 1:
        normal = _maximal_normal_subgroup(group)
        orders.append(len(group) // len(normal))
        group = normal
    return tuple(_simple_group_name(order) for order in sorted(orders))


def _maximal_normal_subgroup(group: Group) -> Group:
    """Starts at the identity, and adds every conjugacy class that does not give the whole group."""
    _, generators = _generated(group.values(), [])
    identity = np.sort(generators[0])
    normal, normal_generators = _generated([identity], [])
    tried: set[bytes] = set()
    for key, element in group.items():
        if key in tried or key in normal:
            continue
        conjugates = _conjugates(element, generators)
        larger, larger_generators = _generated(conjugates.values(), normal_generators)
        if len(larger) < len(group):
            normal, normal_generators = larger, larger_generators
        else:  # The rest of its coset would give the whole group too.
            tried |= {element[member].tobytes() for member in normal.values()}
        tried |= conjugates.keys()
    return normal


def _conjugates(element: Map, generators: list[Map]) -> Group:
    """The element's conjugacy class: g element g^-1, for every g that the generators make."""
    with_inverses = [(generator, np.argsort(generator)) for generator in generators]
    found = {element.tobytes(): element}
    queue = [element]
    for current in queue:  # The loop goes on to whatever it appends.
        for generator, inverse in with_inverses:
            conjugate = generator[current[inverse]]
            key = conjugate.tobytes()
            if key not in found:
                found[key] = conjugate
                queue.append(conjugate)
    return found


def _simple_group_name(order: int) -> str:
    is_prime = all(order % divisor for divisor in range(2, order))
    return f"C{order}" if is_prime else _SIMPLE_GROUPS.get(order, f"simple of order {order}")
