"""Whether a mixer can tell in which order the earlier tokens came."""

from __future__ import annotations

import jax
import numpy as np

from atrpp_jax.devices import COMPILE_MODEL
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.contract import first_weights, perturbed
from atrpp_jax.models.mixer import Mixer

_LENGTH = 16
_TOLERANCE = 1e-4  # Of the largest output.


def order_warnings(model: Backbone) -> list[str]:
    """One for a user's mixer that ignores order, unless the rest of the model could supply it."""
    config = model.config
    has_other_order = config.positions in ("learned", "sinusoidal") or config.local.radius
    if has_other_order or config.canon or len(config.pattern) > 1:
        return []
    return [
        f"{name} gives the same output for any order of the earlier tokens, so one layer of it "
        "cannot tell which write came last. Give it positions, such as rotary ones, or a decay."
        for name, mixer in model.own_mixers.items()
        if _ignores_order(mixer)
    ]


def _ignores_order(mixer: Mixer) -> bool:
    """On random weights, with all the tokens before the last one reversed."""
    random = np.random.RandomState(0)
    row = random.randn(_LENGTH, mixer.config.width).astype(np.float32)
    x = np.stack([row, np.concatenate([row[-2::-1], row[-1:]])])
    (initial,) = first_weights(mixer, x, seeds=[0])
    variables = perturbed({"params": initial}, random)
    with jax.default_matmul_precision("highest"):
        y = jax.jit(mixer.apply, compiler_options=COMPILE_MODEL)(variables, x, None)[0]
    in_order, backwards = np.asarray(y)[:, -1]
    return bool(abs(in_order - backwards).max() <= _TOLERANCE * abs(in_order).max())
