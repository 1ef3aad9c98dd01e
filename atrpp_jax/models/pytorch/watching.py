"""Stands between a module and PyTorch's recorder, and sees each operation first.

The recorder runs a module on tensors that have shapes and no values. But a tensor that depends on
neither the inputs nor the weights, such as a mask or a buffer, is *fixed*: its values can be worked
out. So a module may branch on those, and may use any of PyTorch's operations to make them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from atrpp_jax.models.pytorch import lines

aten = torch.ops.aten

LINE = "users_line"  # The key of a node's `meta` that says where it came from.

_INDEXES = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Refusal(Exception):
    """Something that cannot be translated. Its arguments are the fact and the remedy."""


class Watcher(TorchDispatchMode):
    """Notes the user's line of each operation, and knows the values of fixed tensors.

    Attributes:
      hides_gradient: The first line that computes from the inputs or weights with gradients off.
    """

    def __init__(
        self,
        weights: Mapping[str, torch.Tensor],
        varying: Sequence[Any],
        buffers: Iterable[tuple[torch.Tensor, torch.Tensor]],
        translates: Callable[[Any], bool],
    ) -> None:
        """The weights must not be written to. Each buffer comes with a copy of its values."""
        super().__init__()
        self.hides_gradient, self._just_made = "", None
        self._translates, self._recording = translates, varying[0].fake_mode
        self._weights = {_memory(weight): name for name, weight in weights.items()}
        self._varying = {_memory(tensor) for tensor in varying}
        self._stand_ins = WeakIdKeyDictionary()
        self._values = WeakIdKeyDictionary(dict(buffers))
        self._not_yet_run: deque[tuple[Any, Any, Any]] = deque()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":  # Questions, such as which device a tensor is on.
            return func(*args, **(kwargs or {}))
        line = lines.running()
        if func is not aten.lift_fresh.default:
            args, kwargs = pytree.tree_map_only(torch.Tensor, self._stand_in, (args, kwargs))
        # PyTorch hands over a new tensor, such as that of `zeros`, by a `detach` if it was seen
        # here. Recorded as one, that would cut the gradient of all that is then written into it.
        if func is aten.detach.default and args[0] is self._just_made:
            func = aten.alias.default
        if func in _INDEXES:
            args = (args[0], self._without_masks(func, args[1]), *args[2:])
        if func._schema.is_mutable and (name := self._weights.get(_memory(_tensors(args)[0]))):
            remedy = "only the optimiser may; compute a new tensor from it instead"
            raise Refusal(f"changes its parameter {name} in place", remedy)

        result = self._run(func, *args, **(kwargs or {}))
        self._just_made = result if _is_factory(func) else None
        note_line(line)
        if not torch.is_grad_enabled() and not self.hides_gradient:
            floats = [t for t in _tensors(result) if t.is_floating_point() or t.is_complex()]
            self.hides_gradient = "" if self.is_fixed(floats) else line
        return result

    def is_fixed(self, tree: Any) -> bool:
        """Whether no tensor in it depends on the inputs or the weights."""
        return not any(_memory(tensor) in self._varying for tensor in _tensors(tree))

    def compute(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """The function of the values of fixed tensors. Those are worked out only when asked for."""

        def run(function: Any, arguments: Any) -> Any:
            args, kwargs = pytree.tree_map_only(FakeTensor, self._values.__getitem__, arguments)
            return function(*args, **kwargs)

        with _disable_current_modes():
            while self._not_yet_run:
                func, arguments, result = self._not_yet_run.popleft()
                values = _tensors(run(func, arguments))
                for tensor, value in zip(_tensors(result), values, strict=True):
                    self._values[tensor] = value
            return run(function, (args, kwargs))

    def _run(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        has_counts = any(isinstance(one, torch.SymInt) for one in pytree.tree_leaves(args))
        if is_random or has_counts or not self.is_fixed((args, kwargs)):
            result = func(*args, **kwargs)
            self._varying |= {_memory(tensor) for tensor in _tensors(result)}
            return result
        makes_new = not (func._schema.is_mutable or func.is_view or func in _INDEXES)
        if makes_new and (_READS_VALUES & {*func.tags} or not self._translates(func)):
            result = self.compute(func, *args, **kwargs)
            return pytree.tree_map_only(torch.Tensor, self._stand_in, result)
        result = func(*args, **kwargs)
        self._not_yet_run.append((func, (args, kwargs), result))
        return result

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor with values is someone's own, so the module gets a copy to write to."""
        if not isinstance(tensor, FakeTensor):
            if tensor not in self._stand_ins:
                self._stand_ins[tensor] = self._run(aten.lift_fresh_copy.default, tensor)
            return self._stand_ins[tensor]
        if tensor.fake_mode is not self._recording:
            remedy = "keep it in an attribute, or make it the same for batches of all sizes"
            raise Refusal("reads a tensor that an earlier call left outside the module", remedy)
        return tensor

    def _without_masks(self, func: Any, indices: list[Any]) -> list[Any]:
        """`x[mask]` is `x[mask.nonzero(as_tuple=True)]`. Writing under one mask needs no places."""
        if func is not aten.index.Tensor and len(_tensors(indices)) == 1:
            return indices
        plain = []
        for index in indices:
            if index is None or index.dtype != torch.bool:
                plain.append(index)
            else:
                places = self._run(aten.nonzero.default, index)
                plain += [self._run(aten.select.int, places, 1, n) for n in range(index.ndim)]
        return plain


class EmptyRowsOfAttention(TorchFunctionMode):
    """PyTorch's attention gives 0 for a query that may see no key, and so is its gradient.

    The operations that it breaks down into have the gradient NaN there. So such a query is let
    see every key, and its output is then set to 0.
    """

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            return self._attend(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _attend(
        self, query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        attend, watcher = torch.nn.functional.scaled_dot_product_attention, self._watcher
        if attn_mask is None or (
            watcher.is_fixed(attn_mask)
            and not watcher.compute(lambda mask: bool(_is_empty(mask).any()), attn_mask)
        ):
            return attend(query, key, value, attn_mask, *args, **kwargs)
        is_empty = _is_empty(attn_mask)
        opened = attn_mask.masked_fill(is_empty, True)
        return attend(query, key, value, opened, *args, **kwargs).masked_fill(is_empty, 0)


def note_line(line: str) -> None:
    """Marks the operations that have been recorded since the last call as that line's."""
    recorder: Any = get_proxy_mode()
    for node in reversed(recorder.tracer.graph.nodes):
        if LINE in node.meta:
            break
        node.meta[LINE] = line


def _is_factory(func: Any) -> bool:
    takes_a_layout = any(argument.name == "pin_memory" for argument in func._schema.arguments)
    return takes_a_layout and func is not aten._to_copy.default


def _is_empty(mask: torch.Tensor) -> torch.Tensor:
    return (~mask if mask.dtype == torch.bool else mask == -torch.inf).all(-1, keepdim=True)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _memory(tensor: torch.Tensor) -> torch.UntypedStorage:
    """The same for a tensor and all its views, since writing to one changes the others."""
    return tensor.untyped_storage()
