"""Mixers by name."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.mixer import Mixer, NamedMixer
from atrpp_jax.models.mixers.attention import Attention, QueryAttention, WindowAttention
from atrpp_jax.models.mixers.based import Based
from atrpp_jax.models.mixers.convolution import Convolution
from atrpp_jax.models.mixers.deltanet import DeltaNet
from atrpp_jax.models.mixers.deltaproduct import DeltaProduct
from atrpp_jax.models.mixers.forgetting_attention import ForgettingAttention
from atrpp_jax.models.mixers.gated_deltanet import GatedDeltaNet
from atrpp_jax.models.mixers.gated_deltanet2 import GatedDeltaNet2
from atrpp_jax.models.mixers.gla import GatedLinearAttention
from atrpp_jax.models.mixers.kda import KimiDeltaAttention
from atrpp_jax.models.mixers.lstm import Lstm
from atrpp_jax.models.mixers.mamba import Mamba
from atrpp_jax.models.mixers.mamba2 import Mamba2
from atrpp_jax.models.mixers.mamba3 import Mamba3
from atrpp_jax.models.mixers.mamba3_mimo import Mamba3Mimo
from atrpp_jax.models.mixers.rwkv7 import Rwkv7
from atrpp_jax.models.mixers.table import Table

SHIPPED: dict[str, type[Mixer]] = {
    "transformer": Attention,
    "window": WindowAttention,
    "query_attention": QueryAttention,
    "convolution": Convolution,
    "mamba": Mamba,
    "mamba2": Mamba2,
    "based": Based,
    "deltanet": DeltaNet,
    "lstm": Lstm,
    "table": Table,
    "gated_deltanet": GatedDeltaNet,
    "gla": GatedLinearAttention,
    "kda": KimiDeltaAttention,
    "deltaproduct": DeltaProduct,
    "rwkv7": Rwkv7,
    "mamba3": Mamba3,
    "forgetting_attention": ForgettingAttention,
    "gated_deltanet2": GatedDeltaNet2,
    "mamba3_mimo": Mamba3Mimo,
}
MIXERS = dict(SHIPPED)

# The hand-set circuits are chosen by `model.name` too.
CIRCUIT_NAMES = (
    "pointer_jumping",
    "pointer_doubling",
    "position_lookup",
    "streaming_table",
    "flipflop_solver",
    "mod_counter",
    "convolved_lookup",
    "split_memory",
    "sealed_table",
    "log_depth",
    "krohn_rhodes",
    "boundary_detector",
    "latest_write",
    "finite_machine",
    "fading_machine",
    "document_hop",
    "short_sighted",
    "soft_attention",
    "wrong_argmax",
)


def register_mixer(name: str, mixer: type[Mixer]) -> None:
    """Makes a subclass of `Mixer` available as `model.name`.

    Args:
      name: Letters, digits and underscores. The mixer's options are then `model.mixers.NAME`.
        A shipped name then stands for yours, and its stored trials are kept apart from yours.
      mixer: The class. Registering a name again replaces it from then on, and models that are
        already loaded keep theirs.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w+", name):
        raise bad_value("name", name, "use letters, digits and underscores")
    if not (isinstance(mixer, type) and issubclass(mixer, Mixer)):
        raise bad_value("mixer", mixer, "give a subclass of atrpp_jax.Mixer")
    MIXERS[name] = mixer


def named_mixers(config: ModelConfig) -> tuple[NamedMixer, ...]:
    """The class for each name of the pattern, as it is registered now."""
    registered: dict[str, Any] = MIXERS
    for name in config.pattern:
        if name not in registered:
            choices = [*MIXERS, *(CIRCUIT_NAMES if len(config.pattern) == 1 else ())]
            remedy = f"unknown; register a mixer of your own first, or {choose_from(name, choices)}"
            raise bad_value("model.name", config.name, remedy)
    return tuple(
        NamedMixer(name, SHIPPED[name] if is_shipped(name) else _stand_in(registered[name]))
        for name in config.pattern
    )


def is_shipped(name: str) -> bool:
    """Whether that name now stands for a shipped mixer."""
    return name in SHIPPED and MIXERS[name] is SHIPPED[name]


def is_own(mixer: NamedMixer) -> bool:
    """Whether it is a user's, which no test of ours vouches for."""
    return mixer.kind is not SHIPPED.get(mixer.name)


def forget_compiled_mixers() -> None:
    """Makes users' mixers be traced again, in case a constant of theirs was edited in place."""
    _stand_in.cache_clear()


@cache
def _stand_in(mixer: Any) -> type[Mixer]:
    """Traces and compiled programs are kept by class, so a new subclass starts without any."""
    return type(mixer.__name__, (mixer,), {"__module__": mixer.__module__})
