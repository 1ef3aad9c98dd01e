"""The holonomy decomposition: any automaton as a cascade of permutation-reset parts.

This is the constructive form of the Krohn-Rhodes theorem. The
cascade narrows the state down from the set of all states to a single one, a part at a time.

- An **image** is a set that some word maps all the states onto. Single states count as images too.
- The **tiles** of an image are the largest images that lie strictly inside it.
- Two images are **equivalent** if words map each onto the other. A word that does so pairs off
  their tiles, so equivalent images can number their tiles alike.
- An image's **height** counts the steps down to a single state, where a step leads to a tile or
  to an image under some input, and a step to an equivalent image is free.

There is one part for each height. It is handed an image, and its state picks a tile of it, which it
hands on. An input either maps the old image onto the new one, and so permutes the tiles, or into a
single tile, and so resets the part.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Int

from atrpp_jax.tasks.automata import algebra

if TYPE_CHECKING:
    import networkx as nx

MAX_IMAGES = 1000  # Of two states or more.
MAX_MOVES = 50_000

Image = frozenset[int]
Table = Int[np.ndarray, "states inputs"]
Permutation = tuple[int, ...]  # Where each of a part's states goes.
Move = Permutation | int  # A number resets the part to that state.

IDLE = 0  # The state of a part whose image is lower than itself, and is handed on as it is.


class TooLargeError(Exception):
    """Says which limit an automaton is past."""


class Context(NamedTuple):
    """All that a part knows of the parts above it, and of the input."""

    old: Image  # What it was handed before the input.
    new: Image
    symbol: int


@dataclasses.dataclass(frozen=True)
class Part:
    """A small automaton, each of whose moves is a permutation or a reset."""

    states: int
    moves: dict[Context, Move]
    tiles: dict[Image, dict[int, Image]]  # For each image of its height, the tile of each state.

    def narrowed(self, image: Image, state: int) -> Image:
        """What it hands on."""
        return self.tiles[image][state] if image in self.tiles else image

    def after(self, state: int, context: Context) -> int:
        """Its next state."""
        move = self.moves[context]
        return move if isinstance(move, int) else move[state]

    @property
    def permutations(self) -> list[Permutation]:
        """Those among its moves, and the identity. They generate its holonomy group."""
        moves = {move for move in self.moves.values() if not isinstance(move, int)}
        return sorted({tuple(range(self.states)), *moves})


@dataclasses.dataclass(frozen=True)
class Cascade:
    """Parts from the top down. Each reads the input and those above it, and never those below."""

    everything: Image
    parts: tuple[Part, ...]

    def coordinates_of(self, state: int) -> list[int]:
        """A state for each part, which together stand for that state of the automaton."""
        image, coordinates = self.everything, []
        for part in self.parts:
            coordinates.append(_tile_around({state}, part.tiles.get(image)))
            image = part.narrowed(image, coordinates[-1])
        return coordinates

    def state_of(self, coordinates: Sequence[int]) -> int:
        """The automaton's state."""
        image = self.everything
        for part, coordinate in zip(self.parts, coordinates, strict=True):
            image = part.narrowed(image, coordinate)
        (state,) = image
        return state

    def step(self, coordinates: Sequence[int], symbol: int) -> list[int]:
        """The parts' states after an input."""
        old = new = self.everything
        moved = []
        for part, coordinate in zip(self.parts, coordinates, strict=True):
            moved.append(part.after(coordinate, Context(old, new, symbol)))
            old, new = part.narrowed(old, coordinate), part.narrowed(new, moved[-1])
        return moved


def decompose(table: Table) -> Cascade:
    """The cascade of a transition table. Past a limit, it raises `TooLargeError`.

    >>> from atrpp_jax.tasks.automata.catalogue import named
    >>> cascade = decompose(named("Grid4").table)
    >>> len(cascade.parts), cascade.state_of(cascade.step(cascade.coordinates_of(2), 1))
    (3, 3)
    """
    everything = frozenset(range(len(table)))
    steps = _steps_between_images(table, everything)
    contexts = {Context(everything, everything, symbol) for symbol in range(table.shape[1])}
    parts, move_count = [], 0
    for classes in _classes_by_height(steps):
        move_count += len(contexts)
        _check_moves(move_count)
        parts.append(_part(table, steps, classes, contexts))
        contexts = _contexts_below(parts[-1])
    return Cascade(everything, tuple(parts))


def describe(table: Table) -> dict[str, Any]:
    """For each part, its states, its group and whether it resets. Or else the limit it is past."""
    try:
        cascade = decompose(table)
    except TooLargeError as limit:
        return {"parts": None, "too_large": str(limit)}
    return {
        "parts": [
            {
                "states": part.states,
                "group": algebra.describe_group(part.permutations),
                "resets": any(isinstance(move, int) for move in part.moves.values()),
            }
            for part in cascade.parts
        ]
    }


def _check_moves(count: int) -> None:
    if count > MAX_MOVES:
        raise TooLargeError(f"its cascade has more than {MAX_MOVES:,} moves")


def _moved(table: Table, image: Iterable[int], symbol: int) -> Image:
    return frozenset(table[list(image), symbol].tolist())


def _steps_between_images(table: Table, everything: Image) -> nx.DiGraph:
    """The images of two states or more. An edge has its input as `symbol`, or leads to a tile."""
    import networkx as nx  # It is slow to import, and every command imports this module.

    steps = nx.DiGraph()
    images = [everything] if len(everything) > 1 else []
    steps.add_nodes_from(images)
    for image in images:  # The loop goes on to whatever it appends.
        for symbol in range(table.shape[1]):
            if len(moved := _moved(table, image, symbol)) == 1:
                continue
            if moved not in steps:
                images.append(moved)
            steps.add_edge(image, moved, symbol=symbol)
        if len(images) > MAX_IMAGES:
            raise TooLargeError(f"words map its states onto more than {MAX_IMAGES:,} sets")
        _check_moves(len(images) * table.shape[1])

    largest_first = sorted(images, key=len, reverse=True)
    for image in images:
        tiles: list[Image] = []
        for other in largest_first:
            if other < image and not any(other < tile for tile in tiles):
                tiles.append(other)
        steps.add_edges_from((image, tile) for tile in tiles)
        lone_states = sorted(image.difference(*tiles))
        steps.nodes[image]["tiles"] = tiles + [frozenset([state]) for state in lone_states]
    return steps


def _classes_by_height(steps: nx.DiGraph) -> list[list[list[Image]]]:
    """The classes of equivalent images at each height, from the top down."""
    import networkx as nx

    classes = nx.condensation(steps)
    from_the_bottom = [
        sorted((sorted(classes.nodes[node]["members"], key=sorted) for node in nodes), key=_first)
        for nodes in nx.topological_generations(classes.reverse())
    ]
    return from_the_bottom[::-1]


def _first(images: list[Image]) -> list[int]:
    return sorted(images[0])


def _part(
    table: Table, steps: nx.DiGraph, classes: list[list[Image]], contexts: set[Context]
) -> Part:
    """The part for these classes, with a move for each context that it may meet."""
    import networkx as nx

    # Each class gets states of its own. A word carries its numbering from one image to the rest.
    tiles: dict[Image, dict[int, Image]] = {}
    states = 0
    for members in classes:
        first = members[0]
        tiles[first] = dict(enumerate(steps.nodes[first]["tiles"], states))
        states += len(tiles[first])
        for source, target in nx.bfs_edges(steps.subgraph(members), first):
            symbol = steps.edges[source, target]["symbol"]
            tiles[target] = {
                state: _moved(table, tile, symbol) for state, tile in tiles[source].items()
            }

    moves: dict[Context, Move] = {}
    for context in sorted(contexts, key=lambda c: (sorted(c.old), sorted(c.new), c.symbol)):
        old, new, symbol = context
        moved = _moved(table, old, symbol)
        if moved == new and new in tiles:
            state_of = {tile: state for state, tile in tiles[new].items()}
            goes_to = list(range(states))
            for state, tile in tiles[old].items():
                goes_to[state] = state_of[_moved(table, tile, symbol)]
            moves[context] = tuple(goes_to)
        else:
            moves[context] = _tile_around(moved, tiles.get(new))
    return Part(states, moves, tiles)


def _tile_around(states: Iterable[int], tiles: dict[int, Image] | None) -> int:
    if tiles is None:
        return IDLE
    return next(state for state, tile in tiles.items() if tile.issuperset(states))


def _contexts_below(part: Part) -> set[Context]:
    return {
        context._replace(
            old=part.narrowed(context.old, state),
            new=part.narrowed(context.new, part.after(state, context)),
        )
        for context in part.moves
        for state in part.tiles.get(context.old, [IDLE])
    }
