"""Each mixer against an outside implementation, in outputs and gradients, with the same weights.

A case gives their layer's output as a function of our weights, so that PyTorch's gradients come
back in our layout. `.ci/references` installs what this needs, and runs it.
"""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention
from transformers.models.mamba.modeling_mamba import MambaMixer
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from transformers.models.olmo_hybrid.modeling_olmo_hybrid import OlmoHybridGatedDeltaNet
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.mixers.mamba3_mimo import Mamba3Mimo
from atrpp_jax.models.parameters import path_text
from tests.builders import VOCABULARY, random_mixer, small_config
from tests.references.without_gpu import fla_layers, mamba3_layer

WIDTH, HEADS, STATE, TIME = 24, 3, 12, 15  # Two chunks, the second of them partial.
SIZE = WIDTH // HEADS
SIZES = {"layers": 1, "width": WIDTH, "heads": HEADS, "state_size": STATE, "chunk_size": 8}
TOLERANCE = 1e-4  # Of an array's largest entry.
torch.set_num_threads(1)


def call(layer, x, weights):
    """Their layer, with every one of its parameters replaced."""
    own = dict(layer.named_parameters())
    assert weights.keys() == own.keys()
    weights = {name: weights[name].reshape(own[name].shape) for name in own}
    y = torch.func.functional_call(layer, weights, (x,))
    return y[0] if isinstance(y, tuple) else y


def dense(w, *names):
    """Our kernels, side by side, as the weight of one of PyTorch's layers."""
    return torch.cat([w[f"{name}/kernel"].T for name in names])


def qkv(w, sizes, convolved=True):
    """Our one projection and convolution, as three of each."""
    parts = {"proj": dense(w, "input")}
    if convolved:
        parts["conv1d"] = w["convolution/taps"].T
    return {
        f"{name}_{kind}.weight": part
        for kind, whole in parts.items()
        for name, part in zip("qkv", whole.split(sizes), strict=True)
    }


def mamba(w, x, mixer):
    config = transformers.MambaConfig(hidden_size=WIDTH, state_size=STATE, expand=mixer.expand)
    weights = {
        "in_proj.weight": dense(w, "input", "gate"),
        "conv1d.weight": w["convolution/taps"].T,
        "conv1d.bias": w["convolution/bias"],
        "x_proj.weight": dense(w, "selection"),
        "dt_proj.weight": dense(w, "step"),
        "dt_proj.bias": w["step_bias"],
        "A_log": w["log_rate"].T,
        "D": w["skip"],
        "out_proj.weight": dense(w, "output"),
    }
    return call(MambaMixer(config, 0).eval(), x, weights)


def mamba2(w, x, mixer):
    sizes = {"num_heads": HEADS, "head_dim": SIZE * mixer.expand, "n_groups": 1, "chunk_size": 8}
    config = transformers.Mamba2Config(
        hidden_size=WIDTH, state_size=STATE, expand=mixer.expand, **sizes
    )
    weights = {
        "in_proj.weight": dense(w, "gate", "input", "step"),
        "conv1d.weight": w["convolution/taps"].T,
        "conv1d.bias": w["convolution/bias"],
        "dt_bias": w["step_bias"],
        "A_log": w["log_rate"],
        "D": w["skip"],
        "norm.weight": w["norm/scale"],
        "out_proj.weight": dense(w, "output"),
    }
    return call(Mamba2Mixer(config, 0).eval(), x, weights)


def deltanet(w, x, mixer):
    layer = fla_layers("delta_net").DeltaNet(
        hidden_size=WIDTH, num_heads=HEADS, allow_neg_eigval=mixer.negative_eigenvalues
    )
    weights = {
        **qkv(w, WIDTH),
        "b_proj.weight": dense(w, "strength"),
        "o_norm.weight": w["norm/scale"],
        "o_proj.weight": dense(w, "output"),
    }
    return call(layer, x, weights)


def based(w, x, mixer):
    layer = fla_layers("based").BasedLinearAttention(WIDTH, mixer.feature_size, HEADS, HEADS)
    sizes = [HEADS * mixer.feature_size] * 2 + [WIDTH]
    return call(layer, x, {**qkv(w, sizes, convolved=False), "o_proj.weight": dense(w, "output")})


def _delta_sizes(mixer):
    return {
        "hidden_size": WIDTH,
        "num_attention_heads": HEADS,
        "linear_num_key_heads": HEADS,
        "linear_num_value_heads": HEADS,
        "linear_key_head_dim": SIZE,
        "linear_value_head_dim": SIZE * mixer.expand,
        "rms_norm_eps": 1e-5,
    }


def qwen3_next(w, x, mixer):
    def head_by_head(*parts):
        return torch.cat([part.reshape(HEADS, -1, WIDTH) for part in parts], 1)

    inputs = dense(w, "input").split([WIDTH, WIDTH, WIDTH * mixer.expand])
    weights = {
        "in_proj_qkvz.weight": head_by_head(*inputs, dense(w, "gate")),
        "in_proj_ba.weight": head_by_head(dense(w, "strength"), dense(w, "step")),
        "conv1d.weight": w["convolution/taps"].T,
        "dt_bias": w["step_bias"],
        "A_log": w["log_rate"],
        "norm.weight": w["norm/scale"],
        "out_proj.weight": dense(w, "output"),
    }
    config = transformers.Qwen3NextConfig(**_delta_sizes(mixer))
    return call(Qwen3NextGatedDeltaNet(config, 0), x, weights)


def _gates_and_output(w):
    weights = {
        "b_proj.weight": dense(w, "strength"),
        "g_proj.weight": dense(w, "gate"),
        "o_norm.weight": w["norm/scale"],
        "o_proj.weight": dense(w, "output"),
    }
    if "log_rate" in w:
        decay = dense(w, "step"), w["step_bias"], w["log_rate"]
        weights.update(zip(("a_proj.weight", "dt_bias", "A_log"), decay, strict=True))
    return weights


def olmo_hybrid(w, x, mixer):
    config = transformers.OlmoHybridConfig(
        linear_allow_neg_eigval=mixer.negative_eigenvalues, **_delta_sizes(mixer)
    )
    weights = {
        **qkv(w, [WIDTH, WIDTH, WIDTH * mixer.expand], convolved=False),
        "conv1d.weight": w["convolution/taps"].T,
        **_gates_and_output(w),
    }
    return call(OlmoHybridGatedDeltaNet(config, 0), x, weights)


def deltaproduct(w, x, mixer):
    layer = fla_layers("gated_deltaproduct").GatedDeltaProduct(
        hidden_size=WIDTH,
        num_heads=HEADS,
        head_dim=SIZE,
        expand_v=mixer.expand,
        num_householder=mixer.householders,
        allow_neg_eigval=mixer.reflects,
        use_forget_gate=bool(mixer.forgets),
    )
    key_width = WIDTH * mixer.householders
    inputs = qkv(w, [WIDTH, key_width, key_width * mixer.expand])
    return call(layer, x, {**inputs, **_gates_and_output(w)})


def kimi_linear(w, x, mixer):
    config = transformers.KimiLinearConfig(
        hidden_size=WIDTH, num_attention_heads=HEADS, linear_num_heads=HEADS, linear_head_dim=SIZE
    )
    weights = {
        **qkv(w, WIDTH, convolved=False),
        "conv1d.weight": w["convolution/taps"].T,
        "forget_gate.f_a_proj.weight": dense(w, "step_down"),
        "forget_gate.f_b_proj.weight": dense(w, "step_up"),
        "forget_gate.dt_bias": w["step_bias"],
        "forget_gate.A_log": w["log_rate"],
        "b_proj.weight": dense(w, "strength"),
        "g_a_proj.weight": dense(w, "gate_down"),
        "g_b_proj.weight": dense(w, "gate_up"),
        "o_norm.weight": w["norm/scale"],
        "o_proj.weight": dense(w, "output"),
    }
    return call(KimiLinearDeltaAttention(config, 0), x, weights)


def gated_deltanet2(w, x, mixer):
    layer = fla_layers("gdn2").GatedDeltaNet2(
        WIDTH, mixer.expand, SIZE, HEADS, allow_neg_eigval=mixer.negative_eigenvalues
    )
    if not mixer.sigmoid_gate:  # The authors' code, from which this layer was adapted, has a SiLU.
        layer.o_norm.activation = torch.nn.functional.silu
    weights = {
        **qkv(w, [WIDTH, WIDTH, WIDTH * mixer.expand]),
        "f_proj.0.weight": dense(w, "step_down"),
        "f_proj.1.weight": dense(w, "step_up"),
        "dt_bias": w["step_bias"],
        "A_log": w["log_rate"],
        "b_proj.weight": dense(w, "strength"),
        "w_proj.weight": dense(w, "write_gate"),
        "g_proj.0.weight": dense(w, "gate_down"),
        "g_proj.1.weight": dense(w, "gate_up"),
        "g_proj.1.bias": w["gate_up/bias"],
        "o_norm.weight": w["norm/scale"],
        "o_proj.weight": dense(w, "output"),
    }
    return call(layer, x, weights)


def gla(w, x, mixer):
    layer = fla_layers("gla").GatedLinearAttention(
        hidden_size=WIDTH, num_heads=HEADS, use_short_conv=mixer.tuned
    )
    weights = {
        **qkv(w, [WIDTH // 2, WIDTH // 2, WIDTH], convolved=mixer.tuned),
        "gk_proj.0.weight": dense(w, "decay_down"),
        "gk_proj.1.weight": dense(w, "decay_up"),
        "gk_proj.1.bias": w["decay_up/bias"] + (3 if mixer.tuned else 0),
        "g_proj.weight": dense(w, "gate"),
        "g_norm_swish_gate.weight": w["norm/scale"],
        "o_proj.weight": dense(w, "output"),
    }
    return call(layer, x, weights)


def forgetting_attention(w, x, mixer):
    layer = fla_layers("forgetting_attn").ForgettingAttention(
        WIDTH, HEADS, qk_norm=mixer.normalises_keys, use_output_gate=mixer.gates_output
    )
    layers = ["query", "key", "value", "forget", "output", *["gate"] * mixer.gates_output]
    weights = {f"{name[0]}_proj.weight": dense(w, name) for name in layers}
    weights["f_proj.bias"] = w["forget/bias"]
    if mixer.normalises_keys:
        weights |= {"q_norm.weight": w["query_norm/scale"], "k_norm.weight": w["key_norm/scale"]}
    return call(layer, x, weights)


def _their_mamba3(mixer):
    return mamba3_layer(
        d_model=WIDTH,
        d_state=STATE,
        expand=mixer.expand,
        headdim=SIZE * mixer.expand,
        rope_fraction=mixer.turning_share,
        is_mimo=isinstance(mixer, Mamba3Mimo),
        mimo_rank=mixer.steps_per_token,
    )


def mamba3(w, x, mixer):
    layer = _their_mamba3(mixer)
    # Channel i turns with i + pairs in ours, with i + STATE / 2 in their MIMO form, and with its
    # neighbour in their plain one.
    turning, still = torch.arange(STATE).tensor_split([2 * layer.num_rope_angles])
    if layer.is_mimo:
        order = torch.cat([turning.reshape(2, -1), still.reshape(2, len(still) // 2)], 1).ravel()
    else:
        order = torch.cat([turning.reshape(2, -1).T.ravel(), still])
    keys_and_queries = dense(w, "key", "query").reshape(-1, STATE, WIDTH)[:, order].flatten(0, 1)
    timing = dense(w, "step", "rate", "own_share", "speed")
    weights = {
        "in_proj.weight": torch.cat([dense(w, "gate", "value"), keys_and_queries, timing]),
        "B_norm.weight": w["key_norm/scale"][order],
        "C_norm.weight": w["query_norm/scale"][order],
        "B_bias": w["key_bias"][..., order],
        "C_bias": w["query_bias"][..., order],
        "dt_bias": w["step_bias"],
        "D": w["skip"],
        "out_proj.weight": dense(w, "output"),
    }
    if layer.is_mimo:
        scales = w["value_scales"], w["gate_scales"], w["output_scales"]
        weights.update(zip(("mimo_x", "mimo_z", "mimo_o"), scales, strict=True))
    return call(layer, x, weights)


def rwkv7(w, x, mixer):
    """The author's function for one token of one row, as the first layer."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"RWKV_V7_ON": "1", "RWKV_JIT_ON": "0", "RWKV_CUDA_ON": "0"}.items():
            patch.setenv(name, value)
        for compiler in ("script", "script_method"):  # TorchScript crashes beside jaxlib.
            patch.setattr(torch.jit, compiler, lambda function: function)
        step = importlib.import_module("rwkv.model").RWKV_x070_TMix_one

    def low_rank(name):
        return w[f"{name}_down/kernel"], w[f"{name}_up/kernel"]

    weights = (
        *(w[f"{name}_shift"] for name in ("query", "decay", "key", "value", "strength", "gate")),
        *(w["decay_bias"], *low_rank("decay"), w["strength_bias"], *low_rank("strength")),
        *(None, None, None),  # What blends in the first layer's values.
        *(*low_rank("gate"), w["removal_scale"], w["strength_share"], w["bonus"]),
        *(w[f"{name}/kernel"] for name in ("query", "key", "value", "output")),
        *(w["norm_scale"], w["norm_bias"]),
    )
    outputs = []
    for row in x:
        previous, state = torch.zeros(WIDTH), torch.zeros(HEADS, SIZE, SIZE)
        for token in row:
            y, previous, state, _ = step(0, HEADS, SIZE, token, previous, None, state, *weights)
            outputs.append(y)
    return torch.stack(outputs).reshape(x.shape)


# A mixer's first case is in chunks. A second one compiles faster without, and covers that path too.
CASES = [
    ("mamba", mamba, {"expand": 2}),
    ("mamba2", mamba2, {"expand": 2}),
    ("deltanet", deltanet, {}),
    ("deltanet", deltanet, {"negative_eigenvalues": True, "chunk_size": 1}),
    ("based", based, {}),
    ("gated_deltanet", qwen3_next, {"expand": 2}),
    ("gated_deltanet", olmo_hybrid, {"negative_eigenvalues": True, "chunk_size": 1}),
    ("kda", kimi_linear, {}),
    ("gated_deltanet2", gated_deltanet2, {"expand": 2}),
    (
        "gated_deltanet2",
        gated_deltanet2,
        {"sigmoid_gate": True, "negative_eigenvalues": True, "chunk_size": 1},
    ),
    ("deltaproduct", deltaproduct, {"expand": 2}),
    (
        "deltaproduct",
        deltaproduct,
        {"householders": 3, "reflects": False, "forgets": True, "chunk_size": 1},
    ),
    ("gla", gla, {}),
    ("gla", gla, {"tuned": True, "chunk_size": 1}),
    ("rwkv7", rwkv7, {}),
    ("mamba3", mamba3, {"expand": 2}),
    ("mamba3", mamba3, {"turning_share": 1.0, "chunk_size": 1}),
    ("mamba3_mimo", mamba3, {"expand": 2}),
    ("mamba3_mimo", mamba3, {"rank": 3, "turning_share": 1.0, "chunk_size": 1}),
    ("forgetting_attention", forgetting_attention, {}),
    (
        "forgetting_attention",
        forgetting_attention,
        {"normalises_keys": True, "gates_output": True, "chunk_size": TIME},
    ),
]


@pytest.mark.parametrize(
    ("name", "reference", "options"), CASES, ids=[f"{name} {options}" for name, _, options in CASES]
)
def test_a_mixer_equals_its_reference(name, reference, options):
    mixer, weights = random_mixer(small_config(name, mixers={name: options}, **SIZES))
    # With fast decays alone, a fault in what one chunk hands to the next would fade away unseen.
    for bias in {"step_bias", "decay_bias"} & weights.keys():
        weights = {**weights, bias: 2 * weights[bias] - 2.5}
    x, direction = np.random.RandomState(0).randn(2, 2, TIME, WIDTH).astype(np.float32)

    def loss(inputs):
        y, _ = mixer.apply({"params": inputs["weights"]}, inputs["x"], None)
        return jnp.vdot(y, direction), y

    gradients, y = jax.jit(jax.grad(loss, has_aux=True))({"weights": weights, "x": x})
    ours = {"y": y, "x": gradients["x"], **by_path(gradients["weights"])}

    tensors = {
        path: torch.tensor(array, requires_grad=True)
        for path, array in {"x": x, **by_path(weights)}.items()
    }
    y = reference(tensors, tensors["x"], mixer)
    y.backward(torch.tensor(direction))
    theirs = {"y": y.detach(), **{path: tensor.grad for path, tensor in tensors.items()}}

    errors = {
        path: float(abs(np.asarray(ours[path]) - array.numpy()).max() / array.abs().max())
        for path, array in theirs.items()
    }
    print(f"the largest error is {max(errors.values()):.1e}")
    assert not {path: error for path, error in errors.items() if not error < TOLERANCE}


@pytest.mark.parametrize("name", ["mamba3", "mamba3_mimo"])
def test_mamba3_counts_its_authors_cache_and_one_weight_for_each_head(name):
    model = Backbone(small_config(name, **SIZES, expand=2), VOCABULARY)
    cache = _their_mamba3(model.mixers[0]).allocate_inference_cache(1, TIME)
    assert costs.state_size(model, 2) == sum(array.numel() for array in cache) + HEADS


def by_path(tree):
    return {path_text(path): array for path, array in jax.tree.leaves_with_path(tree)}
