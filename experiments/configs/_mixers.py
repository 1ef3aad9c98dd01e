"""How a config asks for a mixer with our aids to learning."""

from __future__ import annotations

from typing import Any

from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.mixer import mixer_options
from atrpp_jax.models.registry import SHIPPED


def tuned(model: str) -> dict[str, Any]:
    """A sweep's entry for a mixer or a pattern, with `tuned` set in each mixer that has it.

    >>> tuned("mamba2+transformer")
    {'model.name': 'mamba2+transformer', 'model.mixers.mamba2.tuned': True}
    """
    names = [name for name in ModelConfig(model).pattern if "tuned" in mixer_options(SHIPPED[name])]
    return {"model.name": model, **{f"model.mixers.{name}.tuned": True for name in names}}
