"""A bare name starts as its authors' layer does, in all but the backbone's matrices and biases."""

import jax
import numpy as np
import pytest
import torch
from scipy import stats

from atrpp_jax.models.parameters import path_text
from atrpp_jax.models.registry import SHIPPED
from tests.builders import small_config
from tests.references.without_gpu import fla_layers, load, mamba3_layer

COUNT = 4096  # Heads of one channel each. So many tell rates from 0 to 16 from those from 1 to 16.
MAMBA = {"d_model": 16, "expand": COUNT // 16, "d_state": 4}
FLA = {"hidden_size": 16, "head_dim": 1, "num_heads": COUNT}
DECAY = {"step_bias": "dt_bias", "log_rate": "A_log"}
TAPS = {"convolution/taps": "k_conv1d.weight"}
MAMBA3 = {"step_bias": "dt_bias", "key_bias": "B_bias", "query_bias": "C_bias", "skip": "D"}

# Their layer, and for each of our parameters the name of theirs.
CASES = {
    "mamba": (
        lambda: load("mamba_ssm.modules.mamba_simple").Mamba(**MAMBA, dt_rank=COUNT // 16),
        {
            "convolution/taps": "conv1d.weight",
            "step/kernel": "dt_proj.weight",
            "step_bias": "dt_proj.bias",
            "log_rate": "A_log",
            "skip": "D",
        },
    ),
    "mamba2": (
        lambda: load("mamba_ssm.modules.mamba2").Mamba2(**MAMBA, headdim=1),
        {"convolution/taps": "conv1d.weight", **DECAY, "skip": "D"},
    ),
    "mamba3": (lambda: mamba3_layer(**MAMBA, headdim=1), MAMBA3),
    "mamba3_mimo": (
        lambda: mamba3_layer(**MAMBA, headdim=1, is_mimo=True),
        MAMBA3 | {"value_scales": "mimo_x", "gate_scales": "mimo_z", "output_scales": "mimo_o"},
    ),
    "deltanet": (lambda: fla_layers("delta_net").DeltaNet(hidden_size=16, expand_k=256), TAPS),
    "gated_deltanet": (lambda: fla_layers("gated_deltanet").GatedDeltaNet(**FLA), TAPS | DECAY),
    "kda": (lambda: fla_layers("kda").KimiDeltaAttention(**FLA), TAPS | DECAY),
    "gated_deltanet2": (lambda: fla_layers("gdn2").GatedDeltaNet2(**FLA), TAPS | DECAY),
    "deltaproduct": (
        lambda: fla_layers("gated_deltaproduct").GatedDeltaProduct(**FLA),
        TAPS | DECAY,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_first_weights_are_drawn_as_the_authors_draw_them(name):
    make_layer, names = CASES[name]
    torch.manual_seed(0)
    theirs = dict(make_layer().named_parameters())
    options = {"forgets": True} if name == "deltaproduct" else {}
    mixer = SHIPPED[name](small_config(name, width=COUNT, heads=COUNT), **options)

    @jax.jit  # The large matrices are not returned, and so never drawn.
    def first_weights():
        params = mixer.init(jax.random.key(0), np.ones((1, 1, COUNT), np.float32), None)["params"]
        by_path = {path_text(path): x for path, x in jax.tree.leaves_with_path(params)}
        return {path: by_path[path] for path in names}

    for path, ours in first_weights().items():
        samples = (np.asarray(x).ravel().round(4) for x in (ours, theirs[names[path]].detach()))
        assert stats.ks_2samp(*samples, method="asymp").pvalue > 1e-3, path
