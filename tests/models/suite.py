"""Every registered mixer, and the options that change how a model is wired."""

import pytest

from atrpp_jax.models.registry import SHIPPED
from tests.builders import small_config

# Those whose function the option changes. `deltaproduct` gains only the decay of "gated".
_TUNED = {name: {"tuned": True} for name in ("mamba", "mamba2", "based", "deltanet", "gla")}

PLAIN = {name: small_config(name, radius=3) for name in SHIPPED}
OPTIONS = {
    "learned": small_config("transformer", positions="learned", heads=1, log_length_scaling=True),
    "alibi": small_config("window", positions="alibi", radius=5, log_length_scaling=True),
    "sinusoidal": small_config("transformer", positions="sinusoidal", recency_bias=True),
    "no positions": small_config("transformer", positions="none", mlp_ratio=0),
    "no convolution": small_config("mamba", conv_width=1, expand=2),
    "gated": small_config("deltaproduct", mixers={"deltaproduct": {"forgets": True}}),
    "reflecting": small_config("deltanet", negative_eigenvalues=True),
    "local convolution": small_config("mamba2", local={"radius": 4, "where": "both"}),
    "local window": small_config("lstm", local={"radius": 4, "kind": "window", "where": "both"}),
    "pattern": small_config("lstm+query_attention", layers=3),
    "canon": small_config("transformer+gla", canon="ABCD"),
    "tuned": small_config("+".join(_TUNED), layers=len(_TUNED), mixers=_TUNED, mlp_ratio=0),
    "looped": small_config(
        "lstm+window", layers=3, looped_blocks=2, radius=3, canon="AB", tied_readout=True
    ),
}
ALL = PLAIN | OPTIONS
GROWING = {"transformer", "query_attention", "forgetting_attention"}
QUICK = tuple(SHIPPED)[:11]
RECURRENT = [name for name in PLAIN if name not in (*GROWING, "window", "convolution")]


def every(configs, quick=None):
    """Cases beyond those named in `quick` are marked slow."""
    cases = [
        pytest.param(
            config, id=name, marks=[pytest.mark.slow] * (quick is not None and name not in quick)
        )
        for name, config in configs.items()
    ]
    return pytest.mark.parametrize("config", cases)
