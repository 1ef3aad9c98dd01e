"""The settings of the backbone, and the values that it shares out among its mixers."""

from __future__ import annotations

import dataclasses
from typing import Any

from atrpp_jax.settings import Values, setting

MAX_RADIUS = 4096
CANON_PLACES = "ABCD"

_TUNED = " (tuned)"


def _shared(default: Any, **limits: Any) -> Any:
    """The value of this option in every mixer that has it, and does not set its own.

    The mixers say what each means. The list is closed: a new option belongs to its mixer alone.
    """
    return setting(default, "Shared by the mixers that have this option.", **limits)


@dataclasses.dataclass(frozen=True)
class LocalConfig:
    """Mixing of nearby tokens, ahead of the model's own mixer."""

    radius: int = setting(0, "Earlier tokens mixed in. 0: none.", minimum=0, maximum=MAX_RADIUS)
    kind: str = setting("convolution", "How they are mixed.", choices=("convolution", "window"))
    where: str = setting("blocks", "Where they are.", choices=("blocks", "embeddings", "both"))

    @property
    def is_window(self) -> bool:
        """Whether the mixing is on, and is done by attention."""
        return self.radius > 0 and self.kind == "window"

    def applies_to(self, place: str) -> bool:
        """Whether there is any mixing in the `blocks`, or in the `embeddings`."""
        return self.radius > 0 and self.where in (place, "both")


@dataclasses.dataclass(frozen=True)
class MemoryConfig:
    """Extra input tokens that mean nothing, and whose embeddings are learned."""

    tokens: int = setting(0, "Learned memory tokens in the input.", minimum=0, maximum=256)
    where: str = setting(
        "before", "Before the document, or between it and the query.", choices=("before", "between")
    )


@dataclasses.dataclass(frozen=True)
class DropoutConfig:
    """The share of the units that training drops, in each place."""

    embedding: float = setting(0.0, "On the embeddings.", minimum=0, maximum=0.95)
    attention: float = setting(0.0, "On attention weights.", minimum=0, maximum=0.95)
    mlp: float = setting(0.0, "On the MLP's hidden units.", minimum=0, maximum=0.95)


@dataclasses.dataclass(frozen=True)
class CircuitConfig:
    """Ways to weaken a hand-set circuit, which sets all the other model fields itself."""

    missing_layers: int = setting(0, "Hop layers to leave out.", minimum=0)
    table_size: int | None = setting(
        None, "Rows in the streaming table. None: one for each key.", minimum=1, maximum=4096
    )


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The fields of `config.model`. A mixer reads them as `self.config`."""

    name: str = setting("transformer", "A mixer, a repeating pattern `a+b`, or a circuit.")
    layers: int = setting(4, "Blocks.", minimum=1, maximum=128)
    width: int = setting(64, "The size of the residual stream.", minimum=2, maximum=16384)
    heads: int = _shared(4, minimum=1)
    mlp_ratio: float = setting(
        2.0, "The MLP's size over the width. 0: no MLP.", minimum=0, maximum=64
    )
    activation: str = setting("gelu", "The MLP's activation.", choices=("gelu", "relu", "sine"))
    norm: bool = setting(True, "Apply RMS normalisation.")
    shared_embeddings: bool = setting(
        True, "Embed ID:7 and PAR:7 as one key vector plus a role vector."
    )
    positions: str = setting(
        "rope",
        "learned and sinusoidal join the embeddings; rope and alibi act in attention.",
        choices=("rope", "alibi", "learned", "sinusoidal", "none"),
    )
    rope_base: float = _shared(30_000.0, minimum=1)
    recency_bias: bool = _shared(False)
    alibi_slope: float | None = _shared(None, minimum=0)
    shifted_positions: int = setting(
        0, "The largest random offset of absolute positions in training.", minimum=0, maximum=16384
    )
    log_length_scaling: bool = _shared(False)
    hard_attention: str = _shared("never", choices=("never", "evaluation", "always"))
    radius: int = _shared(16, minimum=0, maximum=MAX_RADIUS)
    state_size: int = _shared(16, minimum=1, maximum=4096)
    conv_width: int = _shared(4, minimum=1, maximum=256)
    expand: int = _shared(1, minimum=1, maximum=16)
    feature_size: int = _shared(8, minimum=1, maximum=64)
    negative_eigenvalues: bool = _shared(False)
    chunk_size: int = _shared(64, minimum=1, maximum=4096)
    mixers: Values = setting(Values(), "Each mixer's own options, as `model.mixers.NAME.OPTION`.")
    local: LocalConfig = LocalConfig()
    memory: MemoryConfig = MemoryConfig()
    dropout: DropoutConfig = DropoutConfig()
    circuit: CircuitConfig = CircuitConfig()
    source: str = setting("", "Filled in for your own mixers: the version of their code.")
    looped_blocks: int = setting(
        0,
        "Only this many blocks have weights, and the layers take them in turn. 0: all.",
        minimum=0,
        maximum=128,
    )
    embedding_scale: float = setting(1.0, "The embeddings' first standard deviation.", minimum=0)
    weight_scale: float | None = setting(
        None,
        "The dense layers' first standard deviation, as in GPT-2. None: 1 / sqrt(inputs).",
        minimum=0,
    )
    tied_readout: bool = setting(False, "An answer's logit is a product with its embedding.")
    canon: str = setting(
        "", "Canon layers. A: before the mixer. B: on q, k and v. C: before the MLP. D: in it."
    )

    @property
    def pattern(self) -> tuple[str, ...]:
        """The names of the mixers that the blocks take in turn."""
        return tuple(name.strip() for name in self.name.split("+"))

    @property
    def is_tuned(self) -> bool:
        """Whether any of its mixers has our aids to learning, and so is not the published layer."""
        return any(map(self._has_tuned, self.pattern))

    def shown_as(self, label: str = "") -> str:
        """What every table, figure and message calls it. No label hides that it is tuned.

        >>> config = ModelConfig("mamba2+transformer", mixers=Values({"mamba2": {"tuned": True}}))
        >>> config.shown_as(), config.shown_as("hybrid")
        ('mamba2 (tuned)+transformer', 'hybrid (tuned)')
        """
        if not self.is_tuned or _TUNED in label:
            return label or self.name
        if label in ("", self.name):
            return "+".join(name + _TUNED * self._has_tuned(name) for name in self.pattern)
        return label + _TUNED

    def _has_tuned(self, mixer: str) -> bool:
        return self.mixers.get(mixer, {}).get("tuned") is True

    @property
    def differs_in_training(self) -> bool:
        """Whether one of these settings acts only in training, or only outside it."""
        noisy = any(dataclasses.astuple(self.dropout)) or self.shifted_positions > 0
        return noisy or self.hard_attention == "evaluation"
