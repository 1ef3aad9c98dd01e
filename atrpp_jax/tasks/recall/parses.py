"""A tree of Treecall before it is tokens, and what can be asked of it."""

from __future__ import annotations

from typing import Any, NamedTuple

from jaxtyping import Bool, Int

from atrpp_jax.tasks.pointers import gather, namespace


class Parse(NamedTuple):
    """By place in the document. Padding has the terminal -1."""

    terminal: Int[Any, "*batch nodes"]
    parent: Int[Any, "*batch nodes"]
    asked: Int[Any, "*batch queries"]  # Terminals.


def rightmost(terminal: Int[Any, "*batch nodes"], asked: Int[Any, "*batch queries"]) -> Any:
    """The place of each asked terminal's last mention."""
    place = namespace(terminal).arange(terminal.shape[-1])
    return ((terminal[..., None, :] == asked[..., None]) * place).max(-1)


def askable(parse: Parse) -> Bool[Any, "*batch nodes"]:
    """The rightmost mention of each terminal that has a parent."""
    place = namespace(parse.terminal).arange(parse.terminal.shape[-1])
    return (parse.parent >= 0) & (rightmost(parse.terminal, parse.terminal) == place)


def answers(parse: Parse) -> Int[Any, "*batch queries"]:
    """The parent of each asked terminal's last mention."""
    return gather(parse.terminal, gather(parse.parent, rightmost(parse.terminal, parse.asked)))
