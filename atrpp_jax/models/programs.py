"""What a function computes, read from the program that JAX traces it to. Nothing is compiled.

A traced program holds every operation and constant, wherever the Python code kept them. It holds
no names, comments or identity modules.
"""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

# JAX's caches of traces are kept apart by the value of this context.
_tracing_round = jax.make_user_context(default_value=0)
_ROUNDS = itertools.count(1)


class Digest(NamedTuple):
    """The hash of a traced program. Complete ones with the same `whole` compute the same."""

    whole: str
    is_complete: bool  # False if it calls back into Python, which no trace can see.


def traced_afresh() -> AbstractContextManager[Any]:
    """Within this, a jitted helper or a loop's body runs again, though JAX has traced it before."""
    return _tracing_round(next(_ROUNDS))


def digest(function: Callable[..., Any], *arguments: Any) -> Digest:
    """Hashes the program that the function traces to. The arguments may be shapes."""
    # JAX remembers the trace of a function that it has seen, so it is given a new one.
    trace = jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)
    program, outputs = trace(*arguments)
    text = _Text()
    for path, leaf in jax.tree.leaves_with_path((arguments, outputs)):
        text.operations.append(f"{jax.tree_util.keystr(path)} {leaf.shape}")
    text.add_program(program)
    return Digest(
        whole=_hash(text.operations + text.scalars),
        is_complete=not any(line.endswith("_callback") for line in text.operations),
    )


def needed_equations(program: core.Jaxpr) -> list[Any]:
    """The program's equations that an output depends on, in order.

    The last state of a sequence, for one, is often unused.
    """
    live = set(map(id, program.outvars))
    needed = []
    for equation in reversed(program.eqns):
        if not live.isdisjoint(map(id, equation.outvars)):
            live.update(map(id, equation.invars))
            needed.append(equation)
    return needed[::-1]


def inner_programs(equation: Any) -> Iterator[core.Jaxpr]:
    """The programs that an equation runs, such as the body of a loop or the branches of a cond."""
    for setting in equation.params.values():
        for value in setting if isinstance(setting, tuple) else (setting,):
            if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
                yield value.jaxpr if isinstance(value, core.ClosedJaxpr) else value


class _Text:
    """A program as lines, in which each variable is a number that counts up from 0."""

    def __init__(self) -> None:
        self.operations: list[str] = []
        self.scalars: list[str] = []

    def add_program(self, program: Any) -> None:
        """Adds the lines of a `Jaxpr` or a `ClosedJaxpr`, and of the programs inside it."""
        values = getattr(program, "consts", ())
        program = getattr(program, "jaxpr", program)
        constants = dict(zip(map(id, program.constvars), values, strict=False))
        numbers = {id(variable): number for number, variable in enumerate(program.invars)}

        def names(variables: Any) -> Iterator[str]:
            for variable in variables:
                if isinstance(variable, core.Literal):
                    yield self._constant(variable.val)
                elif id(variable) in constants:
                    yield self._constant(constants[id(variable)])
                else:
                    yield str(numbers.setdefault(id(variable), len(numbers)))

        for equation in needed_equations(program):
            self.operations += [equation.primitive.name, *names(equation.invars), "->"]
            self.operations += names(equation.outvars)
            for name, value in sorted(equation.params.items()):
                self._add_setting(name, value)
        self.operations += ["return", *names(program.outvars)]

    def _add_setting(self, name: str, value: Any) -> None:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            self.add_program(value)
        elif type(value) in (tuple, list):
            self.operations.append(f"{name}: {len(value)}")
            for item in value:
                self._add_setting(name, item)
        elif name != "name" and not _is_python_code(value):
            without_addresses = re.sub(r" at 0x[0-9a-f]+", "", repr(value))
            self.operations.append(f"{name}={without_addresses}")

    def _constant(self, value: Any) -> str:
        """The line for a constant. A scalar's value is set aside, in `scalars`."""
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        if array.size == 1:
            self.scalars.append(repr(array.item()))
            return "scalar"
        return f"{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"


def _is_python_code(value: Any) -> bool:
    """Whether it is a function, like a custom gradient's rule, which the gradient's trace shows."""
    return hasattr(value, "call_wrapped") or (callable(value) and not isinstance(value, type))


def _hash(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]
