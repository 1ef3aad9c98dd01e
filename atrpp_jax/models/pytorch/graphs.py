"""Records what a PyTorch module does to inputs of one shape, and does the same in JAX."""

from __future__ import annotations

import contextlib
import operator
import re
import textwrap
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jaxtyping import Array
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.models.pytorch import building, lines
from atrpp_jax.models.pytorch.building import Recipe, seeded, state_of_other_generators
from atrpp_jax.models.pytorch.operations import OPERATIONS
from atrpp_jax.models.pytorch.original import error_on_one_row
from atrpp_jax.models.pytorch.selections import Selections
from atrpp_jax.models.pytorch.watching import (
    LINE,
    EmptyRowsOfAttention,
    Refusal,
    Watcher,
    note_line,
)

SITE_PREFIX = "site_"

# Keywords that say how a result is stored. Its type is taken from the graph.
_STORAGE = ("dtype", "layout", "device", "pin_memory", "memory_format")
_READS_VALUES = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)
_BRANCH = (
    "has a shape, a branch or a Python number that depends on values",
    "compute both sides, and choose with torch.where or a mask",
)
_PAST_THE_END = r"(?i)(index|indices).* out of (range|bounds|DATA bounds)"
# They give no result, and a traced program cannot raise an error.
_ASSERTIONS = ("_assert", "_linalg_check_errors", "sym_constrain_range")

OnSite = Callable[[str, Array, str], Array]  # From a site's name, its array and the user's line.


class Graph(NamedTuple):
    """The operations, and how the flat list of their outputs is nested."""

    name: str  # The module's class.
    operations: torch.fx.GraphModule
    structure: Any
    buffers: list[np.ndarray]
    hides_gradient: str  # The first line that computes from the inputs or weights under `no_grad`.


class _InMode(torch.nn.Module):
    """Sets the mode within the call, since a module's own `train` may compute from its weights."""

    def __init__(self, inner: torch.nn.Module, mode: bool) -> None:
        super().__init__()
        self.inner, self.mode = inner, mode

    def forward(self, *arguments: Any) -> Any:
        """The inner module's outputs, and its losses."""
        self.inner.train(self.mode)
        return self.inner(*arguments), building.losses_of(self.inner) if self.mode else {}


class _KeepingLines(torch.fx.Interpreter):
    """Runs a graph while another is recorded, and hands each operation's line on."""

    line = ""

    def run_node(self, node: Any) -> Any:
        """The node's value."""
        self.extra_traceback, self.line = False, node.meta.get(LINE, "")
        result = super().run_node(node)
        note_line(self.line)
        return result


def record(recipe: Recipe, training: bool, arguments: Any) -> Graph:
    """`arguments` is a tree with a shape and a type in place of each array."""
    # A table that the code keeps outside the module, as under `lru_cache`, is filled by this call.
    # The recording would fill it with a tensor that has no values.
    own_error = error_on_one_row(recipe, training, arguments)
    with recipe.borrowed() as module:
        name = type(module).__name__
        # The recording has no values, so it would not notice. JAX would then read the last entry.
        if own_error and re.search(_PAST_THE_END, str(own_error)):
            fact = f"reads past the end of a tensor on {arguments[0].shape[1]} tokens"
            raise _refused(name, lines.raising(own_error), fact, "make its tables long enough")
        try:
            return _record(module, training, arguments)
        except Refusal as refusal:
            raise _refused(name, lines.raising(refusal), *refusal.args) from None
        except _READS_VALUES as error:
            raise _refused(name, lines.raising(error), *_BRANCH) from error
        except Exception as error:
            if isinstance(error, InputError) or own_error:
                raise
            raise _unsupported(name, lines.raising(error), _described(error)) from error


def _record(module: torch.nn.Module, training: bool, arguments: Any) -> Graph:
    name, in_mode = type(module).__name__, _InMode(module, training)
    weights, buffers = building.trained(in_mode), building.fixed(in_mode)
    held = {key: tensor.detach() for key, tensor in (weights | buffers).items()}
    leaves, given = jax.tree.flatten(arguments)
    values, noted = {key: held[key].clone() for key in buffers}, []

    def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
        # The module gets copies, so that it may write to them.
        copies = [tensor.clone() for tensor in tensors]
        own, inputs = dict(zip(held, copies, strict=False)), copies[len(held) :]
        watcher = Watcher(
            weights={key.removeprefix("inner."): own[key] for key in weights if training},
            varying=[*inputs, *copies[: len(weights)]],
            buffers=[(own[key], values[key]) for key in buffers],
            translates=_translates,
        )
        with watcher, EmptyRowsOfAttention(watcher):
            results = torch.func.functional_call(in_mode, own, jax.tree.unflatten(given, inputs))
        outputs, structure = jax.tree.flatten(results)
        noted.append((structure, watcher.hides_gradient))
        return outputs

    tensors = [*held.values(), *(torch.from_numpy(np.empty(a.shape, a.dtype)) for a in leaves)]
    trace = partial(make_fx, tracing_mode="fake", _allow_non_fake_inputs=True)
    # With oneDNN on, an LSTM would be one operation that nothing breaks down.
    without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with _marked_sites(module), without_onednn, _no_hidden_draws(module):
        # Given no rules at all, PyTorch 2.14 adds one that drops every `detach`.
        written = _KeepingLines(trace(flat, _STRIDES)(*tensors))
    # JAX has no writing in place, and fewer operations than PyTorch.
    pure = torch.func.functionalize(lambda *inputs: written.run(*inputs), remove="mutations")
    try:
        operations = trace(pure, _decompositions())(*tensors)
    except _READS_VALUES as error:
        raise _refused(name, written.line, *_BRANCH) from error
    except Exception as error:
        raise _unsupported(name, written.line, _described(error)) from error
    operations.graph.eliminate_dead_code(_is_needed)
    structure, hides_gradient = noted[0]
    arrays = [held[key].numpy(force=True) for key in buffers]
    return Graph(name, operations, structure, arrays, hides_gradient)


def replay(graph: Graph, weights: list[Array], arguments: Any, on_site: OnSite) -> Any:
    """The module's outputs and its losses. `weights` are in the order of its parameters."""
    inputs = iter([*weights, *graph.buffers, *jax.tree.leaves(arguments)])
    values: dict[Any, Any] = {}
    selections = Selections()
    for node in graph.operations.graph.nodes:
        args, named = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            values[node] = jnp.asarray(next(inputs))
        elif node.op == "get_attr":
            values[node] = jnp.asarray(getattr(graph.operations, node.target).numpy(force=True))
        elif node.op == "output":
            return jax.tree.unflatten(graph.structure, args[0])
        elif node.target is operator.getitem:
            values[node] = args[0][args[1]]
        elif node.target is torch.ops.atrpp.site.default:
            values[node] = on_site(args[1], args[0], node.meta.get(LINE, ""))
        else:
            result = _apply(graph.name, node, args, named, selections)
            values[node] = _typed(result, node.meta["val"])
    raise AssertionError("every graph ends with its output")


def _apply(module_name: str, node: Any, args: Any, named: Any, selections: Selections) -> Any:
    full_name = str(getattr(node.target, "overloadpacket", node.target))
    line = node.meta.get(LINE, "")
    name, tags = full_name.removeprefix("aten."), getattr(node.target, "tags", ())
    if torch.Tag.nondeterministic_seeded in tags:
        remedy = "set its dropout to 0, and use model.dropout"
        raise _refused(module_name, line, f"draws random numbers in {name}", remedy)
    if torch.Tag.data_dependent_output in tags:
        raise _refused(module_name, line, *_BRANCH)

    def operation(*args: Any) -> Any:
        if name not in OPERATIONS:
            raise NotImplementedError(f"the operation {full_name}")
        return OPERATIONS[name](*args, **{k: v for k, v in named.items() if k not in _STORAGE})

    try:
        return selections.apply(node, name, args, operation)
    except NotImplementedError as form:
        raise _unsupported(module_name, line, str(form)) from None
    except (TypeError, ValueError) as error:  # JAX takes fewer types, or fewer forms of a call.
        raise _unsupported(module_name, line, f"a form of {full_name}") from error


def _typed(result: Any, like: Any) -> Any:
    """With the types that PyTorch gives, but none wider than JAX allows."""
    if result is None or isinstance(result, list | tuple):
        return result and list(map(_typed, result, like))
    if not isinstance(like, torch.Tensor):  # A count of rows.
        return result
    dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(str(like.dtype).removeprefix("torch.")))
    is_narrowed = jnp.iscomplexobj(result) and not like.dtype.is_complex
    return jnp.asarray(jnp.real(result) if is_narrowed else result).astype(dtype)


def _refused(module_name: str, line: str, fact: str, remedy: str) -> InputError:
    return bad_value("module", module_name, f"it {lines.noted(fact, line)}; {remedy}")


def _unsupported(module_name: str, line: str, what: str) -> InputError:
    fact = f"uses {what}, which cannot run in JAX here"
    return _refused(module_name, line, fact, "write that part in another way")


def _described(error: Exception) -> str:
    reason = textwrap.shorten(str(error).strip().partition("\n")[0], 100).rstrip(".")
    return f"a step that PyTorch does not record ({reason})"


def _translates(operation: Any) -> bool:
    is_site = operation is torch.ops.atrpp.site.default
    return is_site or operation._opname in OPERATIONS or operation in _decompositions()


def _is_needed(node: Any) -> bool:
    """Whether it must stay in the graph even if nothing reads it."""
    return node.is_impure() and not getattr(node.target, "__name__", "").startswith(_ASSERTIONS)


@cache
def _decompositions() -> dict[Any, Any]:
    """PyTorch's own rules for breaking down the operations that are not in our table."""
    rules = torch._decomp.core_aten_decompositions()
    kept = {op: rule for op, rule in rules.items() if op._opname not in OPERATIONS}
    views = torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default
    return kept | _STRIDES | dict.fromkeys(views, _view_of_any_layout)


def _view_of_any_layout(x: torch.Tensor, sizes: list[int]) -> Any:
    """Breaking an operation down can leave its result in a layout that a later view refuses."""
    return NotImplemented if x.is_contiguous() else x.contiguous().view(sizes)


def _check_strides(x: torch.Tensor, *_: Any, **__: Any) -> Any:
    """A JAX array has no layout in memory, and is read as if it were stored row by row."""
    if not x.is_contiguous() or x.storage_offset():
        raise Refusal("uses as_strided on a slice or a transpose", "use unfold or indexing")
    return NotImplemented


_STRIDES: dict[Any, Any] = {torch.ops.aten.as_strided.default: _check_strides}


@torch.library.custom_op("atrpp::site", mutates_args=())
def _site(x: torch.Tensor, name: str) -> torch.Tensor:
    """An identity would leave no trace in the graph, and this does."""
    return x.clone()


_site.register_fake(lambda x, name: torch.empty_like(x))


@contextlib.contextmanager
def _no_hidden_draws(module: torch.nn.Module) -> Iterator[None]:
    """A graph would keep one draw from NumPy or Python for good."""
    with seeded(0):
        before = state_of_other_generators()
        yield
        if state_of_other_generators() != before:
            fact = "draws random numbers from NumPy or Python in its forward"
            raise _refused(type(module).__name__, lines.of_forward(module), fact, "draw none")


@contextlib.contextmanager
def _marked_sites(module: torch.nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for path, child in module.named_modules():
            if (name := path.rpartition(".")[2]).startswith(SITE_PREFIX):
                name = name.removeprefix(SITE_PREFIX)
                hooks.enter_context(
                    child.register_forward_hook(lambda _, __, x, name=name: _site(x, name))
                )
        yield
