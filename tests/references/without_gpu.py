"""Runs the layers of packages whose kernels need a GPU, on those packages' own plain forms."""

import builtins
import importlib.metadata
import types
from functools import cache
from unittest import mock

import torch
from torch.nn import functional

_NEED_A_GPU = ("fla", "mamba_ssm", "triton", "cutlass", "cuda", "quack")


@cache
def load(name, **replacements):
    """An installed module, with mocks for what it imports from those packages.

    A layer that met a mock could give no tensor, so all that it calls is in `replacements`.
    """

    def import_or_mock(imported, scope=None, local=None, names=(), level=0):
        if level or imported.partition(".")[0] in _NEED_A_GPU:
            return mock.MagicMock()
        return builtins.__import__(imported, scope, local, names, level)

    package = importlib.metadata.distribution("fla-core" if name.startswith("fla") else "mamba-ssm")
    path = package.locate_file(name.replace(".", "/") + ".py")
    module = types.ModuleType(name)
    module.__builtins__ = {**vars(builtins), "__import__": import_or_mock}
    exec(compile(path.read_text(), path, "exec"), vars(module))
    vars(module).update(replacements)
    return module


class ShortConvolution(torch.nn.Conv1d):
    def __init__(self, hidden_size, kernel_size, bias, activation):
        assert activation == "silu"
        shape = {"groups": hidden_size, "padding": kernel_size - 1}
        super().__init__(hidden_size, hidden_size, kernel_size, bias=bias, **shape)

    def forward(self, x, **_):
        return functional.silu(super().forward(x.mT).mT[:, : x.shape[1]]), None


class Norm(torch.nn.RMSNorm):
    """With a second argument, it is gated by that one's activation."""

    def __init__(self, hidden_size, eps, activation="swish", **_):
        super().__init__(hidden_size, eps)
        self.activation = {"swish": functional.silu, "sigmoid": torch.sigmoid}[activation]

    def forward(self, x, gate=None):
        return super().forward(x) * (1 if gate is None else self.activation(gate))


class GroupNorm(torch.nn.Module):
    def __init__(self, num_groups, hidden_size, is_rms_norm):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(hidden_size))
        self.settings = {"num_groups": num_groups, "is_rms_norm": is_rms_norm}

    def forward(self, x):
        plain = load("fla.modules.norm.layernorm").group_norm_ref
        return plain(x, self.weight, None, **self.settings)


def _unit(x):
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _by_head(*arrays):
    return [array.transpose(1, 2) for array in arrays]


def _delta_rule(q, k, v, beta, use_qk_l2norm_in_kernel, **_):
    assert use_qk_l2norm_in_kernel
    plain = load("fla.ops.delta_rule.naive").delta_rule_recurrence
    return plain(*_by_head(_unit(q), _unit(k), v, beta))[0].transpose(1, 2), None


def _delta_product(q, k, v, g, beta, num_householder, use_qk_l2norm_in_kernel, **_):
    assert use_qk_l2norm_in_kernel
    plain = load("fla.ops.gated_delta_product.naive").naive_recurrent_gated_delta_product
    scale = q.shape[-1] ** -0.5
    return plain(_unit(q), _unit(k), v, g, beta, scale, num_householder=num_householder)


def _gated_delta_rule2(q, k, v, g, b, w, use_qk_l2norm_in_kernel, **_):
    assert use_qk_l2norm_in_kernel
    return load("fla.ops.gdn2.naive").naive_recurrent_gdn2(_unit(q), _unit(k), v, g, b, w)


def _gla(q, k, v, gk, **_):
    return load("fla.ops.gla.naive").naive_recurrent_gla(q, k, v, gk)


def _based(q, k, v, scale, use_norm):
    plain = load("fla.ops.based.naive").naive_parallel_based
    return plain(*_by_head(q, k, v), scale, use_norm).transpose(1, 2)


def _forgetting_attention(q, k, v, g, **_):
    return load("fla.ops.forgetting_attn.naive").naive_forgetting_attn(q, k, v, g)


@cache
def fla_layers(name):
    """A module of flash-linear-attention's layers."""
    return load(
        f"fla.layers.{name}",
        get_layer_cache=lambda *_, **__: None,
        unpad_hidden_states=lambda hidden_states, *_, **__: (hidden_states, None, None),
        repad_hidden_states=lambda hidden_states, *_, **__: hidden_states,
        ShortConvolution=ShortConvolution,
        RMSNorm=Norm,
        FusedRMSNormGated=Norm,
        GroupNorm=GroupNorm,
        fused_recurrent_delta_rule=_delta_rule,
        chunk_gated_delta_product=_delta_product,
        chunk_gdn2=_gated_delta_rule2,
        fused_recurrent_gla=_gla,
        parallel_based=_based,
        parallel_forgetting_attn=_forgetting_attention,
    )


def _mamba3_by_steps(Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z, scales, pairwise, **_):
    """Feeds one token at a time to the two functions that mamba-ssm tests its own step with."""
    turn = load("mamba_ssm.ops.triton.mamba3.mamba3_mimo_rotary_step")
    step = load("mamba_ssm.ops.cute.mamba3.mamba3_step_fn").selective_state_update_fused_ref_v2
    batch, time, heads, size = V.shape
    Q, K = (x.expand(-1, -1, -1, heads, -1) for x in (Q, K))
    by_rank = (x.transpose(0, 1) for x in (*scales, Q_bias, K_bias))
    value_scales, gate_scales, output_scales, *biases = by_rank
    state, angle = torch.zeros(batch, heads, size, K.shape[-1]), torch.zeros_like(Angles[:, 0])
    last, outputs = (torch.zeros_like(K[:, 0]), torch.zeros_like(V[:, 0])), []
    for t in range(time):
        dt, value = DT[..., t], V[:, t]
        query, key, angle = turn.apply_rotary_qk_inference_reference(
            Q[:, t], K[:, t], angle, Angles[:, t], dt, *biases, rotate_pairwise=pairwise
        )
        present = ADT[..., t] / dt, key, query, value_scales, value, gate_scales, Z[:, t], dt
        y, state = step(state, *present, *last, Trap[..., t].sigmoid(), D, output_scales)
        last = key, value
        outputs.append(y)
    return torch.stack(outputs, 1)


def _mamba3_siso(Q, K, Q_bias, K_bias, V, **others):
    """As the layer's own `step` does, it takes a rank of 1 and scales of 1."""
    ranked = {"Q": Q, "K": K, "Q_bias": Q_bias, "K_bias": K_bias}
    ranked = {name: x.unsqueeze(2 if x.ndim == 4 else 1) for name, x in ranked.items()}
    ones = torch.ones_like(V[0, 0, :, None])
    return _mamba3_by_steps(**ranked, V=V, **others, scales=[ones] * 3, pairwise=True)


def _mamba3_mimo(MIMO_V, MIMO_Z, MIMO_Out, **others):
    return _mamba3_by_steps(**others, scales=(MIMO_V, MIMO_Z, MIMO_Out), pairwise=False)


def mamba3_layer(**settings):
    kernels = {"mamba3_siso_combined": _mamba3_siso, "mamba3_mimo_combined": _mamba3_mimo}
    return load("mamba_ssm.modules.mamba3", RMSNormGated=Norm, **kernels).Mamba3(**settings)
