"""Causal signatures of sequence architectures on reasoning tasks.

The names here are the public API. All other modules may change.
"""

from atrpp_jax import sweep
from atrpp_jax.config import default_config
from atrpp_jax.errors import InputError

__version__ = "0.1.0"

__all__ = ["InputError", "default_config", "sweep"]
