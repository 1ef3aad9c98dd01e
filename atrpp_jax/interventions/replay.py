"""Runs a traced program's operations one at a time, so that some results can be changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array

from atrpp_jax.models.programs import inner_programs

# Operations that run their inner program just once, unlike a loop or a branch.
CALLS = ("jit", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call")

# From an equation to what becomes of its one result, or to None if that stays.
Changes = Callable[[Any], Callable[[Array], Array] | None]


def replay(closed: Any, inputs: Sequence[Any], change_of: Changes) -> list[Any]:
    """Evaluates a `Jaxpr` or a `ClosedJaxpr`, and steps into each call that holds a change."""
    program = getattr(closed, "jaxpr", closed)
    values = dict(zip(program.constvars, getattr(closed, "consts", ()), strict=True))
    values.update(zip(program.invars, inputs, strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [each.val if isinstance(each, core.Literal) else values[each] for each in variables]

    for equation in program.eqns:
        if any(change_of(inner) for inner, _ in _called_by(equation)):
            called = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            results = replay(called, read(equation.invars), change_of)
        else:
            given = list({each: None for each in equation.invars if isinstance(each, core.Var)})
            alone = program.replace(
                constvars=[], invars=given, outvars=equation.outvars, eqns=[equation]
            )
            results = core.jaxpr_as_fun(core.ClosedJaxpr(alone, []))(*read(given))
        if change := change_of(equation):
            results = [change(jnp.asarray(*results))]
        values.update(zip(equation.outvars, results, strict=True))
    return read(program.outvars)


def reachable_equations(program: core.Jaxpr) -> Iterator[tuple[Any, core.Jaxpr]]:
    """In order, those that `replay` can change, each with the program that holds it."""
    for equation in program.eqns:
        yield equation, program
        yield from _called_by(equation)


def _called_by(equation: Any) -> Iterator[tuple[Any, core.Jaxpr]]:
    for inner in inner_programs(equation) if equation.primitive.name in CALLS else ():
        yield from reachable_equations(inner)
