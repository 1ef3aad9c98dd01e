"""The contract that every sequence mixer keeps."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn

from atrpp_jax.errors import bad_value
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.whole_sequence import with_carry
from atrpp_jax.settings import SHARED, Option, declared_options

Carry = Any

# What other people's code calls two fields of `config.model`.
_OTHER_NAMES = {
    **dict.fromkeys(("d_model", "dim", "embed_dim", "hidden_size", "model_dim", "n_embd"), "width"),
    **dict.fromkeys(("n_head", "n_heads", "num_heads"), "heads"),
}


class Mixer(nn.Module):
    """A causal map `x -> y` or `(x, carry) -> (y, carry)`. Both are `[batch, time, width]`.

    The carry is None at the start of a sequence. After that it holds all that the mixer knows of
    earlier tokens, as arrays with a leading batch axis. Feeding a sequence in pieces must give the
    outputs of feeding it whole. A mixer without one is run again on all earlier tokens in its
    place, and gets no `store`.

    Each field of a subclass is an option, which a config sets as `model.mixers.NAME.OPTION`. One
    without a default, such as `d_model: int` or `num_heads: int`, is `SHARED`.

    Attributes:
      config: The fields of `config.model`.
      use_muon: By parameter, whether Muon trains it. A key is a path within the mixer, such as
        `gate/kernel`, and may hold `*`. Otherwise Muon takes each matrix named `kernel` that has 9
        or more rows and columns, and AdamW the rest.
      use_weight_decay: Likewise, whether it decays. Otherwise those named `kernel` do.
      selects_outputs: The mixer takes a third argument, `positions` of shape `[batch, outputs]` or
        None, and returns y at those positions alone. That saves most of the last block's work.
      has_heads: Its `heads` option, or else `model.heads`, must divide the width.
      query_only: The block drops its output before the query.

    >>> import jax.numpy as jnp
    >>> class RunningSum(Mixer):
    ...     scale: float = 0.1
    ...
    ...     @nn.compact
    ...     def __call__(self, x, carry):
    ...         before = 0 if carry is None else carry[:, None]
    ...         total = before + jnp.cumsum(x, axis=1)
    ...         return nn.Dense(x.shape[-1])(self.scale * total), total[:, -1]
    """

    config: ModelConfig

    use_muon: ClassVar[Mapping[str, bool]] = {}
    use_weight_decay: ClassVar[Mapping[str, bool]] = {}
    selects_outputs: ClassVar[bool] = False
    has_heads: ClassVar[bool] = False
    query_only: ClassVar[bool] = False
    # These two only refine the estimate of memory.
    scores_all_tokens: ClassVar[bool] = False
    scans_single_tokens: ClassVar[bool] = False
    # The framework sets this where it has given the mixer a carry of all its inputs.
    replays_inputs: ClassVar[Any] = False

    @property
    def steps_per_token(self) -> int:
        """How many steps its recurrence takes for each token. This too only refines that."""
        return 1

    def __init_subclass__(cls, **settings: Any) -> None:
        for name, hint in inspect.get_annotations(cls).items():
            if name != "config" and not hasattr(cls, name) and "ClassVar" not in str(hint):
                setattr(cls, name, SHARED)
        super().__init_subclass__(**settings)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.init and getattr(self, field.name) is SHARED:
                setattr(self, field.name, shared_value(self.config, field.name))
        super().__post_init__()

    @nn.nowrap
    def state_floats(self, length: int) -> int | None:
        """How many numbers it keeps of a sequence. Define it in a mixer that has no carry."""
        return stated_size(self, length)

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        """Raises an InputError for fields of `config.model` that this mixer cannot use."""
        if cls.has_heads and "heads" not in mixer_options(cls):
            check_heads(config.heads, config.width, "model.heads")

    @nn.nowrap
    def check_options(self) -> None:
        """Raises an InputError for options that do not fit together, or do not fit the width."""
        if self.has_heads and "heads" in mixer_options(type(self)):
            check_heads(size_of(self, "heads"), self.config.width)


@dataclasses.dataclass(frozen=True)
class NamedMixer:
    """A mixer's class, with the name under which a config gives its options."""

    name: str
    kind: type[Mixer]

    def build(self, config: ModelConfig, **linen: Any) -> Mixer:
        """The mixer with its options. `linen` is its `name` in a module, or `parent=None`."""
        kind: Any = self.kind
        return with_carry(kind)(config, **config.mixers.get(self.name, {}), **linen)


def mixer_options(kind: Any) -> dict[str, Option]:
    """The fields of a mixer's class that a config can set."""
    return declared_options(kind, reserved=("config", "name", "parent"))


def shared_field(option: str) -> str:
    """The field of `config.model` that an option follows if it is `SHARED`."""
    return _OTHER_NAMES.get(option, option)


def shared_value(config: ModelConfig, option: str) -> Any:
    """That field's value, or SHARED if there is no such field."""
    value = getattr(config, shared_field(option), SHARED)
    return SHARED if dataclasses.is_dataclass(value) else value


def stated_size(module: Any, length: int) -> int | None:
    """What a module says of its state, by a method with our name or with zoology's."""
    if hasattr(module, "state_floats") and not isinstance(module, Mixer):
        return module.state_floats(length)
    count = getattr(module, "state_size", None)
    return count(sequence_length=length) if callable(count) else None


def ignored_defaults(kind: type[Mixer]) -> list[str]:
    """Fields to which a subclass gives a new value, but no annotation."""
    return [
        name
        for name in mixer_options(kind)
        if getattr(kind, name, None) is not kind.__dataclass_fields__[name].default
    ]


def size_of(mixer: Mixer, name: str) -> int:
    """The mixer's own option of that name if it is a count, and otherwise the shared field."""
    own = getattr(mixer, name) if name in mixer_options(type(mixer)) else None
    return own if isinstance(own, int) and own > 0 else getattr(mixer.config, name)


def check_heads(heads: int, width: int, field: str = "heads") -> None:
    """Refuses a number of heads that does not divide the width."""
    if width % heads:
        remedy = f"use a number that divides the mixer's width, {width}, or change model.width"
        raise bad_value(field, heads, remedy)
