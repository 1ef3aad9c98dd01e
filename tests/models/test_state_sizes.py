"""Each mixer's count of its state, against the formulas in docs/reference/mixers.md.

A formula is the shape of the state in the paper's recurrence, plus what the next token needs of the
last few. No size here comes from our code.
"""

from types import SimpleNamespace

import pytest

from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.registry import SHIPPED
from tests.builders import VOCABULARY, small_config

FIELDS = {
    "D": "width",
    "H": "heads",
    "N": "state_size",
    "E": "expand",
    "W": "conv_width",
    "F": "feature_size",
    "r": "radius",
}
# The first has the published n, R and share that turns, and the second sets them in OPTIONS. One
# length T is shorter than its radius, and one is longer.
FIRST = SimpleNamespace(T=5, D=24, H=2, N=8, E=1, W=4, F=3, r=7, n=2, R=4, turns=0.5, tuned=False)
SECOND = SimpleNamespace(T=11, D=30, H=3, N=14, E=2, W=3, F=4, r=6, n=5, R=7, turns=1.0, tuned=True)
OPTIONS = {
    "based": {"tuned": SECOND.tuned},
    "gla": {"tuned": SECOND.tuned},
    "deltaproduct": {"householders": SECOND.n},
    "mamba3": {"turning_share": SECOND.turns},
    "mamba3_mimo": {"turning_share": SECOND.turns, "rank": SECOND.R},
}


def convolved(s, channels):
    return (s.W - 1) * channels


def based(s):
    features = 1 + 3 * s.F / 2 + s.F**2 / 2
    return (s.D + s.H) * features + s.tuned * convolved(s, 2 * s.H * s.F + s.D)


def mamba3(s, rank):
    last_keys, last_value, angles = rank * s.H * s.N, s.E * s.D, s.H * s.turns * s.N / 2
    return s.E * s.D * s.N + last_keys + last_value + angles + s.H


FORMULAS = {
    "transformer": lambda s: 2 * s.D * s.T,
    "query_attention": lambda s: 2 * s.D * s.T,
    "window": lambda s: 2 * s.D * min(s.r, s.T),
    "forgetting_attention": lambda s: (2 * s.D + s.H) * s.T,
    "convolution": lambda s: s.r * s.D,
    "lstm": lambda s: 2 * s.D,
    "table": lambda s: 2 * s.N * s.D + convolved(s, 3 * s.D + s.N + 1),
    "mamba": lambda s: s.E * s.D * s.N + convolved(s, s.E * s.D),
    "mamba2": lambda s: s.E * s.D * s.N + convolved(s, s.E * s.D + 2 * s.N),
    "mamba3": lambda s: mamba3(s, rank=1),
    "mamba3_mimo": lambda s: mamba3(s, s.R),
    "based": based,
    "gla": lambda s: s.D**2 / (2 * s.H) + s.tuned * convolved(s, 2 * s.D),
    "deltanet": lambda s: s.D**2 / s.H + convolved(s, 3 * s.D),
    "kda": lambda s: s.D**2 / s.H + convolved(s, 3 * s.D),
    "gated_deltanet": lambda s: s.E * s.D**2 / s.H + convolved(s, (2 + s.E) * s.D),
    "gated_deltanet2": lambda s: s.E * s.D**2 / s.H + convolved(s, (2 + s.E) * s.D),
    "deltaproduct": lambda s: s.E * s.D**2 / s.H + convolved(s, (1 + s.n + s.n * s.E) * s.D),
    "rwkv7": lambda s: s.D**2 / s.H + s.D,
}


def count(name, sizes, **fields):
    """A scan over single tokens is the quickest to trace."""
    shared = {field: getattr(sizes, letter) for letter, field in FIELDS.items()}
    fields = {"layers": 1, "mlp_ratio": 0, "chunk_size": 1, **shared, **fields}
    return costs.state_size(Backbone(small_config(name, **fields), VOCABULARY), sizes.T)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_mixers_state_is_as_large_as_its_formula_says(name):
    assert count(name, FIRST) == FORMULAS[name](FIRST)
    assert count(name, SECOND, mixers={name: OPTIONS.get(name, {})}) == FORMULAS[name](SECOND)


def test_every_layer_counts_and_so_do_its_canon_layers():
    fields = {"layers": 3, "looped_blocks": 2, "mlp_ratio": 2, "canon": "ABCD"}
    mixers = 2 * FORMULAS["lstm"](FIRST) + FORMULAS["transformer"](FIRST)
    # A Canon layer keeps 3 tokens. A and C have the width, D the MLP's, and B that of q, k and v.
    canon = 3 * FIRST.D * (3 * (1 + 1 + 2) + 3)
    assert count("lstm+transformer", FIRST, **fields) == mixers + canon
