"""A Transformer for any solvable automaton, whose depth does not depend on the length."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from atrpp_jax.circuits.blueprint import Circuit, Language
from atrpp_jax.circuits.group_product import GroupProduct, inverse
from atrpp_jax.circuits.rules import Amounts, RuleCircuit, Variable, automata_task, bits
from atrpp_jax.errors import bad_value
from atrpp_jax.models.config import CircuitConfig
from atrpp_jax.tasks.automata import holonomy
from atrpp_jax.tasks.automata.holonomy import Image, Move, Part, Permutation


def krohn_rhodes(language: Language, config: CircuitConfig) -> Circuit:
    """The shortcut of Liu et al. (2023): the holonomy cascade, part by part.

    A part takes two blocks, and two more for each step of its group's derived series. Every
    position holds the image that the parts so far hand on, and the last image is a single state.
    """
    task = automata_task(language, "krohn_rhodes")
    plan = RuleCircuit(language, "krohn_rhodes", rounds=True)
    table = task.machine.table
    try:
        cascade = holonomy.decompose(table)
    except holonomy.TooLargeError as limit:
        raise plan.too_large(str(limit)) from None
    if not cascade.parts:
        raise bad_value("task.table", task.table, "one state needs no circuit; give two or more")

    def answer(image: Image) -> Amounts:
        (state,) = image
        return plan.label(task.label[state])

    symbol = plan.by_input(np.arange(table.shape[1]), table.shape[1])
    start = cascade.coordinates_of(task.machine.start)
    after_first = [cascade.step(start, first) for first in range(table.shape[1])]
    handed = _Numbered(plan, [cascade.everything])
    for depth, part in enumerate(cascade.parts):
        first_states = [coordinates[depth] for coordinates in after_first]
        if part is cascade.parts[-1]:
            _add_part(plan, part, symbol, first_states, handed, answer)
        else:
            images = {image for choices in _tiles(part).values() for image in choices.values()}
            in_order = sorted(images, key=sorted)
            handed_on = _Numbered(plan, in_order)
            _add_part(plan, part, symbol, first_states, handed, handed_on.bits)
            handed = handed_on
    return plan.compile()


class _Numbered:
    """A variable that holds one of several things."""

    def __init__(self, plan: RuleCircuit, things: Sequence[Hashable]) -> None:
        self.number = {thing: index for index, thing in enumerate(things)}
        self.variable = plan.variable(len(things))

    def bits(self, thing: Hashable) -> Amounts:
        """What writes it."""
        return bits(self.variable, self.number[thing])


def _tiles(part: Part) -> dict[Image, dict[int, Image]]:
    """For each image that the part may be handed, what it hands on in each state."""
    images = dict.fromkeys(context.new for context in part.moves)
    return {image: part.tiles.get(image, {holonomy.IDLE: image}) for image in images}


def _add_part(
    plan: RuleCircuit,
    part: Part,
    symbol: Variable,
    first_states: Sequence[int],
    handed: _Numbered,
    hand_on: Callable[[Image], Amounts],
) -> None:
    """Adds the blocks of one part, which counts position 0 as a reset to `first_states[input]`.

    Let P[t] be the product of all its permutations so far. If the latest reset, to r, was at s, the
    state is r P[s]^-1 P[t]. So a reset stores r P[s]^-1, which is its `origin`.
    """
    group = GroupProduct(plan, part.permutations)
    if not group.is_solvable:
        remedy = "this automaton is not solvable, so no constant depth is known; use log_depth"
        raise bad_value("model.name", "krohn_rhodes", remedy)
    moves: list[Move] = list(dict.fromkeys([*first_states, *part.moves.values()]))
    move, so_far = _Numbered(plan, moves), _Numbered(plan, group.elements)
    is_reset, origin = plan.variable(2), plan.variable(part.states)

    def with_product(index: int, product: Permutation) -> Amounts:
        chosen = moves[index]
        if isinstance(chosen, int):
            stored = bits(origin, inverse(product)[chosen])
            return so_far.bits(product) | stored | bits(is_reset, 1)
        return so_far.bits(product)

    def choosing(chosen: Move) -> Amounts:
        if len(group.elements) == 1:
            return with_product(move.number[chosen], group.identity)
        factor = group.identity if isinstance(chosen, int) else chosen
        return move.bits(chosen) | group.first_increments(factor)

    # Each position finds its move, from the images that it and the one before were handed.
    old = plan.variable(len(handed.number))
    plan.attend(plan.from_earlier(1, {handed.variable: old}))
    for first, state in enumerate(first_states):
        plan.rule({plan.is_first: 1, symbol: first}, choosing(state))
    for context, chosen in part.moves.items():
        if context.old in handed.number:  # Any other is only ever handed before the first input.
            images = {old: handed.number[context.old], handed.variable: handed.number[context.new]}
            plan.rule({plan.is_first: 0, symbol: context.symbol, **images}, choosing(chosen))

    factors = [group.identity if isinstance(chosen, int) else chosen for chosen in moves]
    group.multiply(move.variable, factors, with_product)

    # The latest origin and the product give the state, and so the tile.
    latest = plan.variable(part.states)
    plan.attend(plan.from_latest([(plan.one, is_reset, 1.0)], {origin: latest}))
    for (image, tiles), product in itertools.product(_tiles(part).items(), group.elements):
        when = {handed.variable: handed.number[image], so_far.variable: so_far.number[product]}
        for state, tile in tiles.items():
            plan.rule({**when, latest: inverse(product)[state]}, hand_on(tile))
