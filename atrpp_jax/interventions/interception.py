"""How the arrays that a Linen model's modules return are reached, without a change to the model.

Flax lets an interceptor replace what a module returns. That is not enough inside `nn.remat`,
`nn.jit` or `nn.vmap`, since JAX lets no value out of a transformation. There the interceptor only
puts a mark on each array. The model is traced to a program, and we run that program's operations
ourselves, stopping at each mark.

Call these inside the jitted function. One that is already traced ignores an outer interceptor.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core.tracers import current_trace
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jaxtyping import Array

from atrpp_jax.interventions.replay import CALLS, replay
from atrpp_jax.models.programs import inner_programs, needed_equations, traced_afresh

Result = TypeVar("Result")
# From a module's path, an array's place in its output and that array, to the array to go on with.
Change = Callable[[str, str, Array], Array]


class Output(NamedTuple):
    """An array that a module returns, in a traced program."""

    module: nn.Module
    place: str  # Within the module's output, if that is a tuple or another tree.
    seen: Any  # Its shape and type as the module saw them. None if the module gave no array.
    is_enclosed: bool  # By any transformation.
    shape: tuple[int, ...] = ()  # With the axes that an enclosing `vmap` hides from the module.
    is_in_loop: bool = False
    is_used: bool = True  # Whether the model's result depends on it.

    @property
    def path(self) -> str:
        """The module's names from the root, joined by slashes."""
        return "/".join(self.module.path)


def outputs_of(function: Callable[..., Any], *arguments: Any) -> list[Output]:
    """Every module's arrays, in the order in which they are computed. It compiles nothing."""
    program, _, marks = _marked_program(function, arguments, paths=None)
    outputs = list(_outputs_in(program.jaxpr, marks))
    # What holds for one call of a module decides how all its calls are reached.
    enclosed = {mark.path for mark in marks.values() if mark.is_enclosed}
    in_loops = {output.path for output in outputs if output.is_in_loop}
    return [
        output._replace(is_enclosed=output.path in enclosed, is_in_loop=output.path in in_loops)
        for output in outputs
    ]


def intercept(run: Callable[[], Result], paths: Collection[str], change: Change) -> Result:
    """Calls `run`, passing the arrays of the modules at these paths through `change`."""

    def change_output(module: nn.Module, output: Any) -> Any:
        if (path := "/".join(module.path)) not in paths:
            return output
        return _map_arrays(lambda place, array: change(path, place, array), output)

    return _after_each_call(run, change_output)


def intercept_enclosed(run: Callable[[], Result], paths: Collection[str], change: Change) -> Result:
    """Like `intercept`, for modules of which some are inside a transformation."""
    program, structure, marks = _marked_program(run, (), paths)

    def change_of(equation: Any) -> Callable[[Array], Array] | None:
        output = _mark_of(equation, marks)
        return output and partial(change, output.path, output.place)

    return jax.tree.unflatten(structure, replay(program, [], change_of))


def _after_each_call(run: Callable[[], Result], change: Callable[[nn.Module, Any], Any]) -> Result:
    open_calls: list[tuple[str, ...]] = []

    def interceptor(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        # A `__call__` that calls its parent's, or is wrapped, comes here again from within.
        if context.method_name != "__call__" or context.module.path in open_calls:
            return call(*args, **kwargs)
        open_calls.append(context.module.path)
        try:
            output = call(*args, **kwargs)
        finally:
            open_calls.pop()
        return change(context.module, output)

    with nn.intercept_methods(interceptor):
        return run()


def _map_arrays(change: Callable[[str, Array], Array], output: Any) -> Any:
    def change_leaf(place: Any, leaf: Any) -> Any:
        return change(jax.tree_util.keystr(place), leaf) if _is_array(leaf) else leaf

    return jax.tree.map_with_path(change_leaf, output)


def _is_array(leaf: Any) -> bool:
    """A random key does not count."""
    return isinstance(leaf, jax.Array) and not jnp.issubdtype(leaf.dtype, jax.dtypes.extended)


def _marked_program(
    function: Callable[..., Any], arguments: Sequence[Any], paths: Collection[str] | None
) -> tuple[core.ClosedJaxpr, Any, dict[str, Output]]:
    """The traced program, the tree of its results, and what each of its marks stands for."""
    marks: dict[str, Output] = {}

    def marked(*inputs: Any) -> Any:
        outermost = current_trace()

        def mark_output(module: nn.Module, output: Any) -> Any:
            is_enclosed = current_trace() != outermost
            if is_enclosed:  # Or the next `nn.jit` of this class would reuse this one's marks.
                fresh_traces.enter_context(traced_afresh())
            if not module.path or (paths is not None and "/".join(module.path) not in paths):
                return output

            def mark(place: str, array: Array | None) -> Array:
                name = f"tap {len(marks)}"
                seen = None if array is None else jax.ShapeDtypeStruct(array.shape, array.dtype)
                marks[name] = Output(module, place, seen, is_enclosed)
                return checkpoint_name(jnp.zeros(()) if array is None else array, name)

            if not any(map(_is_array, jax.tree.leaves(output))):
                mark("", None)  # So that the module is known, and can be refused with a reason.
                return output
            return _map_arrays(mark, output)

        # A part under `nn.jit` would otherwise reuse a trace that has no marks.
        with traced_afresh(), contextlib.ExitStack() as fresh_traces:
            return _after_each_call(lambda: function(*inputs), mark_output)

    program, results = jax.make_jaxpr(marked, return_shape=True)(*arguments)
    return program, jax.tree.structure(results), marks


def _mark_of(equation: Any, marks: dict[str, Output]) -> Output | None:
    return marks.get(equation.params["name"]) if equation.primitive.name == "name" else None


def _outputs_in(
    program: core.Jaxpr, marks: dict[str, Output], is_in_loop: bool = False, is_used: bool = True
) -> Iterator[Output]:
    needed = set(map(id, needed_equations(program))) if is_used else set()
    for equation in program.eqns:
        is_needed = id(equation) in needed
        if output := _mark_of(equation, marks):
            shape = equation.outvars[0].aval.shape  # type: ignore[attr-defined]
            yield output._replace(shape=shape, is_in_loop=is_in_loop, is_used=is_needed)
        for inner in inner_programs(equation):
            loops = is_in_loop or equation.primitive.name not in CALLS
            yield from _outputs_in(inner, marks, loops, is_needed)
