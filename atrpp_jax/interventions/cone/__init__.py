"""The patcher's fast path, for one site of a backbone in every layer."""

from atrpp_jax.interventions.cone.patching import patch_layers

__all__ = ["patch_layers"]
