"""What a language model hands to each of its blocks, and which of that a patch must replace.

Most blocks know of the tokens only through the residual stream. Zamba's also get the embeddings,
and Gemma 4's get an embedding for each layer, and the keys and values of earlier layers. So a patch
at a block replaces everything about a token that was computed before that block, and that it or
a later one is handed. A few short runs show what that is.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import torch

from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.pretrained.scoring import logits_at

# Which block, counted in the order of the calls, and then the keys that lead to one argument.
Place = tuple[Any, ...]
Change = Callable[[Place, torch.Tensor], torch.Tensor]

# Two shapes of a batch of tokens. An axis that follows both is one over the rows, or the tokens.
_SHAPE, _OTHER_SHAPE = (2, 7), (3, 11)


class Input(NamedTuple):
    """An argument of a block that depends on the tokens."""

    row_axis: int
    token_axis: int
    made_before: int  # The first block whose patch replaces it: neither it nor a later one made it.


class Blocks:
    """The blocks of one model. `inputs` has all that they are told of the tokens."""

    def __init__(self, model: Any) -> None:
        self.model, self._modules = model, _list_of_blocks(model)
        self.inputs = self._find_inputs()
        self.count = 1 + max(place[0] for place in self.inputs)

    def replaced_at(self, layer: int) -> dict[Place, Input]:
        """The inputs that a patch at that block replaces."""
        return {
            place: found
            for place, found in self.inputs.items()
            if found.made_before <= layer <= place[0]
        }

    @contextlib.contextmanager
    def changing(self, change: Change) -> Iterator[None]:
        """For one run of the model, each tensor x that a block gets becomes `change(place, x)`."""
        calls = itertools.count()

        def hook(block: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
            return _changed((arguments, named), (next(calls),), change)

        with contextlib.ExitStack() as hooks:
            for block in set(self._modules):
                hooks.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def _find_inputs(self) -> dict[Place, Input]:
        plain, resized = self._handed(_SHAPE), self._handed(_OTHER_SHAPE)
        varying = _differing(plain, self._handed(_SHAPE, first_token=20))
        if not varying:
            raise cannot_patch(self.model, "its blocks are handed nothing about the tokens")

        # What changes when a block's inputs are disturbed is made by that block, or after it.
        made_before = dict.fromkeys(varying, 0)
        for layer in sorted({place[0] for place in varying})[:-1]:
            stream = next(place for place in varying if place[0] == layer)  # Its first argument.
            disturbed = self._handed(_SHAPE, change=partial(_disturbed, stream))
            made_before |= dict.fromkeys(set(_differing(plain, disturbed)) & {*varying}, layer + 1)

        inputs = {}
        for place in varying:
            sizes = list(zip(plain[place].shape, resized[place].shape, strict=True))
            wanted = list(zip(_SHAPE, _OTHER_SHAPE, strict=True))
            if not set(wanted) <= set(sizes):
                problem = f"block {place[0]} is handed an array with no axis over rows or tokens"
                raise cannot_patch(self.model, problem)
            row_axis, token_axis = map(sizes.index, wanted)
            inputs[place] = Input(row_axis, token_axis, made_before[place])
        return inputs

    def _handed(
        self, shape: tuple[int, int], first_token: int = 3, change: Change = lambda place, x: x
    ) -> dict[Place, torch.Tensor]:
        """Every tensor that a block is handed, before any change, in a run on arbitrary tokens."""
        handed = {}

        def record(place: Place, x: torch.Tensor) -> torch.Tensor:
            handed[place] = x.clone()
            return change(place, x)

        vocabulary = self.model.config.get_text_config().vocab_size
        tokens = first_token + torch.arange(shape[0] * shape[1]).reshape(shape)
        with self.changing(record):
            logits_at(self.model, tokens % vocabulary, [0])
        return handed


def cannot_patch(model: Any, problem: str) -> InputError:
    """Its accuracy can still be measured."""
    remedy = f"it cannot be patched, since {problem}; set --config.signature.pairs=0"
    return bad_value("model", model.name_or_path, remedy)


def _list_of_blocks(model: Any) -> torch.nn.ModuleList:
    layers = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == layers:
            return module
    raise cannot_patch(model, f"it has no list of its {layers} blocks")


def _changed(value: Any, place: Place, change: Change) -> Any:
    """A dictionary or list is changed in place, since blocks may leave things there for others."""
    if isinstance(value, torch.Tensor):
        return change(place, value)
    if type(value) is tuple:
        return tuple(_changed(item, (*place, key), change) for key, item in enumerate(value))
    if isinstance(value, list | MutableMapping):
        for key in range(len(value)) if isinstance(value, list) else list(value):
            value[key] = _changed(value[key], (*place, key), change)
    return value


def _disturbed(target: Place, place: Place, x: torch.Tensor) -> torch.Tensor:
    return x.roll(1, -1) if place == target else x


def _differing(first: dict[Place, torch.Tensor], second: dict[Place, torch.Tensor]) -> list[Place]:
    """The places at which two runs differ by more than rounding."""
    return [
        place
        for place, x in first.items()
        if not torch.allclose(x, second[place], rtol=1e-4, atol=1e-7, equal_nan=True)
    ]
