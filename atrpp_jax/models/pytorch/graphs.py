"""Records what a PyTorch module does to inputs of one shape, and does the same in JAX."""

from __future__ import annotations

import contextlib
import operator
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

from atrpp_jax.errors import bad_value
from atrpp_jax.models.pytorch.building import seeded, state_of_other_generators
from atrpp_jax.models.pytorch.operations import OPERATIONS

SITE_PREFIX = "site_"

# Keywords that say how a result is stored. Its type is taken from the graph.
_STORAGE = ("dtype", "layout", "device", "pin_memory", "memory_format")
_READS_VALUES = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)

OnSite = Callable[[str, Array], Array]


class Graph(NamedTuple):
    """The operations, and how the flat list of their outputs is nested."""

    name: str  # The module's class.
    operations: torch.fx.GraphModule
    structure: Any
    buffers: list[np.ndarray]


class _InMode(torch.nn.Module):
    """Sets the mode within the call, since a module's own `train` may compute from its weights."""

    def __init__(self, inner: torch.nn.Module, mode: bool) -> None:
        super().__init__()
        self.inner, self.mode = inner, mode

    def forward(self, *arguments: Any) -> Any:
        """The inner module's outputs."""
        self.inner.train(self.mode)
        return self.inner(*arguments)


def record(module: torch.nn.Module, training: bool, arguments: Any) -> Graph:
    """`arguments` is a tree with a shape and a type in place of each array.

    The module may keep traces of the call, so it must not be used again.
    """
    name, in_mode = type(module).__name__, _InMode(module, training)
    held = {**dict(in_mode.named_parameters()), **dict(in_mode.named_buffers())}
    buffers = [buffer.numpy(force=True) for buffer in module.buffers()]
    leaves, given = jax.tree.flatten(arguments)
    structures = []

    def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
        # The module gets copies, so that it may write to them.
        copies = {key: tensor.clone() for key, tensor in zip(held, tensors, strict=False)}
        inputs = jax.tree.unflatten(given, tensors[len(held) :])
        outputs, structure = jax.tree.flatten(torch.func.functional_call(in_mode, copies, inputs))
        structures.append(structure)
        return outputs

    inputs = [torch.from_numpy(np.empty(leaf.shape, leaf.dtype)) for leaf in leaves]
    weights = [tensor.detach() for tensor in held.values()]
    trace = partial(make_fx, tracing_mode="fake", _allow_non_fake_inputs=True)
    try:
        # With oneDNN on, an LSTM would be one operation that nothing breaks down.
        without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
        with _marked_sites(module), without_onednn, _no_hidden_draws(name):
            # Given no rules at all, PyTorch 2.14 adds one that drops every `detach`.
            written = trace(flat, {})(*weights, *inputs)
        # JAX has no writing in place, and fewer operations than PyTorch.
        pure = torch.func.functionalize(written, remove="mutations")
        operations = trace(pure, _decompositions())(*weights, *inputs)
    except _READS_VALUES as error:
        raise _unsupported(name, "a shape or a branch that depends on values") from error
    operations.graph.eliminate_dead_code()
    return Graph(name, operations, structures[0], buffers)


def replay(graph: Graph, weights: list[Array], arguments: Any, on_site: OnSite) -> Any:
    """The module's outputs. `weights` are in the order of its parameters."""
    inputs = iter([*weights, *graph.buffers, *jax.tree.leaves(arguments)])
    values: dict[Any, Any] = {}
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
            values[node] = on_site(args[1], args[0])
        else:
            values[node] = _typed(_apply(graph.name, node.target, args, named), node.meta["val"])
    raise AssertionError("every graph ends with its output")


def _apply(module_name: str, target: Any, args: Any, named: Any) -> Any:
    namespace, _, name = str(getattr(target, "overloadpacket", target)).partition(".")
    if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
        raise bad_value("module", module_name, f"it draws random numbers ({name}); use no dropout")
    if namespace != "aten" or name not in OPERATIONS:
        raise _unsupported(module_name, f"the operation {namespace}.{name}")
    try:
        return OPERATIONS[name](*args, **{k: v for k, v in named.items() if k not in _STORAGE})
    except NotImplementedError as form:
        raise _unsupported(module_name, str(form)) from None


def _typed(result: Any, like: Any) -> Any:
    """With the types that PyTorch gives, but none wider than JAX allows."""
    if result is None or isinstance(result, list | tuple):
        return result and list(map(_typed, result, like))
    dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(str(like.dtype).removeprefix("torch.")))
    is_narrowed = jnp.iscomplexobj(result) and not like.dtype.is_complex
    return jnp.asarray(jnp.real(result) if is_narrowed else result).astype(dtype)


def _unsupported(module_name: str, what: str) -> Exception:
    remedy = f"it uses {what}, which cannot run in JAX here; write that part in another way"
    return bad_value("module", module_name, remedy)


@cache
def _decompositions() -> dict[Any, Any]:
    """PyTorch's own rules for breaking down the operations that are not in our table."""
    rules = torch._decomp.core_aten_decompositions()
    kept = {op: rule for op, rule in rules.items() if op._opname not in OPERATIONS}
    views = torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default
    return kept | dict.fromkeys(views, _view_of_any_layout)


def _view_of_any_layout(x: torch.Tensor, sizes: list[int]) -> Any:
    """Breaking an operation down can leave its result in a layout that a later view refuses."""
    return NotImplemented if x.is_contiguous() else x.contiguous().view(sizes)


@torch.library.custom_op("atrpp::site", mutates_args=())
def _site(x: torch.Tensor, name: str) -> torch.Tensor:
    """An identity would leave no trace in the graph, and this does."""
    return x.clone()


_site.register_fake(lambda x, name: torch.empty_like(x))


@contextlib.contextmanager
def _no_hidden_draws(module_name: str) -> Iterator[None]:
    """A graph would keep one draw from NumPy or Python for good."""
    with seeded(0):
        before = state_of_other_generators()
        yield
        if state_of_other_generators() != before:
            remedy = "its forward draws random numbers from NumPy or Python; draw none"
            raise bad_value("module", module_name, remedy)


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
