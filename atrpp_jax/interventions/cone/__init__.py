"""The patcher's fast path, for one site of a backbone in every layer."""

from atrpp_jax.interventions.cone.patching import compile_ahead, patch_layers

__all__ = ["compile_ahead", "patch_layers"]
