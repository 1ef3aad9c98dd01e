"""Linear attention, gated recurrences, and layers that learn at test time."""

import math

import torch
import torch.nn.functional as F
from einops import einsum, rearrange, repeat
from torch import nn

from tests.references.zoo.attention import in_heads, joined


class Based(nn.Module):
    """As in zoology: Taylor features, and a method that states the size of its state."""

    def __init__(self, d_model, feature_dim=3, layer_idx=None, **kwargs):
        super().__init__()
        self.d_model, self.feature_dim = d_model, feature_dim
        self.qk, self.v = nn.Linear(d_model, 2 * feature_dim), nn.Linear(d_model, d_model)

    def features(self, x):
        squares = (x.unsqueeze(-1) * x.unsqueeze(-2)).flatten(start_dim=-2) / math.sqrt(2)
        return torch.cat([torch.ones(x[..., :1].shape).to(x.device), x, squares], dim=-1)

    def forward(self, hidden_states, *args, **kwargs):
        q, k = (self.features(a).unsqueeze(-2) for a in self.qk(hidden_states).chunk(2, -1))
        v = self.v(hidden_states).unsqueeze(-1)
        return (q * (k * v).cumsum(1)).sum(-1) / ((q * k.cumsum(1)).sum(-1) + 1e-6)

    def state_size(self, sequence_length=2048):
        return (1 + self.feature_dim + self.feature_dim**2) * (self.d_model + 1)


class Retention(nn.Module):
    """RetNet's parallel form."""

    def __init__(self, width):
        super().__init__()
        self.qkv, self.gate = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.gammas = (1 - torch.exp(torch.linspace(-2, -4, 2))).tolist()
        self.norm = nn.GroupNorm(2, width)

    def forward(self, x):
        steps = torch.arange(x.shape[1]).unsqueeze(1)
        parts, heads = in_heads(self.qkv(x), 2), []
        for n, gamma in enumerate(self.gammas):
            q, k, v = parts[:, :, n]
            decay = gamma ** (steps - steps.T) * (steps >= steps.T).float()
            decay[decay != decay] = 0
            heads.append((q @ k.mT * decay) @ v)
        y = torch.cat(heads, -1)
        return F.silu(self.gate(x)) * self.norm(y.reshape(-1, x.shape[-1])).reshape(x.shape)


class RecurrentGLA(nn.Module):
    """As flash-linear-attention's plain forms: a loop over tokens that fills its output."""

    def __init__(self, width):
        super().__init__()
        self.project = nn.Linear(width, 4 * width)

    def forward(self, x):
        q, k, v, g = (a.float() for a in in_heads(self.project(x), 2, 4))
        state, o = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1]), torch.zeros_like(v)
        for t in range(x.shape[1]):
            state = state * F.logsigmoid(g[:, :, t]).exp()[..., None]
            state += k[:, :, t, :, None] * v[:, :, t, None, :]
            o[:, :, t] = (q[:, :, t, :, None] * state).sum(-2)
        return joined(o).to(x.dtype), state


class ChunkedDelta(nn.Module):
    """DeltaNet in chunks. Each chunk's matrix is inverted in place, row by row."""

    def __init__(self, width, chunk_size=4):
        super().__init__()
        self.project, self.size = nn.Linear(width, 3 * width + 1), chunk_size

    def inverse(self, lower):
        rows = -lower
        for i in range(1, self.size):
            earlier = rows[..., i, :, None].clone() * rows[..., :, :i].clone()
            rows[..., i, :i] = rows[..., i, :i] + earlier.sum(-2)
        return rows + torch.eye(self.size)

    def forward(self, x):
        batch, time, width = x.shape
        assert time % self.size == 0
        chunks = rearrange(self.project(x), "b (n c) d -> b n c d", c=self.size)
        q, k, v, beta = chunks.split(width, -1)
        k, beta = F.normalize(k, dim=-1), beta.sigmoid()
        undo = self.inverse((beta * k @ k.mT).tril(-1))
        u, w = undo @ (beta * v), undo @ (beta * k)
        state, o = x.new_zeros(batch, width, width), torch.empty_like(v)
        for n in range(time // self.size):
            written = u[:, n] - w[:, n] @ state
            o[:, n] = q[:, n] @ state + (q[:, n] @ k[:, n].mT).tril_() @ written
            state = torch.baddbmm(state, k[:, n].mT, written)
        return o.flatten(1, 2)


class InvertedDelta(ChunkedDelta):
    def inverse(self, lower):
        matrix = lower.clone()
        matrix.diagonal(dim1=-2, dim2=-1).add_(1)
        return torch.linalg.inv(matrix)


class Mesa(nn.Module):
    """A ridge regression from keys to values, solved anew at each token."""

    def __init__(self, width):
        super().__init__()
        self.qkv, self.ridge = nn.Linear(width, 3 * width), nn.Parameter(torch.ones(width))

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        gram = torch.einsum("bti,btj->btij", k, k).cumsum(1) + F.softplus(self.ridge).diag_embed()
        return (torch.linalg.solve(gram, q) @ k.mT).tril() @ v


class MinimalMamba(nn.Module):
    def __init__(self, d_model, d_state=3, d_conv=3):
        super().__init__()
        self.in_proj = nn.Linear(d_model, 2 * d_model, bias=False)
        self.conv1d = nn.Conv1d(d_model, d_model, d_conv, groups=d_model, padding=d_conv - 1)
        self.x_proj, self.dt_proj = nn.Linear(d_model, 3 * d_state), nn.Linear(d_state, d_model)
        self.A_log = nn.Parameter(repeat(torch.arange(1, d_state + 1), "n -> d n", d=d_model).log())
        self.D = nn.Parameter(torch.ones(d_model))

    def forward(self, x):
        u, gate = self.in_proj(x).chunk(2, -1)
        u = F.silu(self.conv1d(u.transpose(1, 2))[:, :, : x.shape[1]].transpose(1, 2))
        step, B, C = self.x_proj(u).chunk(3, -1)
        step = F.softplus(self.dt_proj(step))
        decay = einsum(step, -self.A_log.float().exp(), "b l d, d n -> b l d n").exp()
        written = einsum(step, B, u, "b l d, b l n, b l d -> b l d n")
        state, ys = torch.zeros(written[:, 0].shape, device=x.device), []
        for t in range(x.shape[1]):
            state = decay[:, t] * state + written[:, t]
            ys.append(einsum(state, C[:, t], "b d n, b n -> b d"))
        return (torch.stack(ys, dim=1) + u * self.D) * F.silu(gate)


class StateSpaceDual(nn.Module):
    """Mamba-2's quadratic form, with sums of log-decays over segments."""

    def __init__(self, width):
        super().__init__()
        self.project = nn.Linear(width, 3 * width + 1)

    def forward(self, x):
        C, B, u, rate = self.project(x).split(x.shape[-1], -1)
        below = torch.ones(x.shape[1], x.shape[1], dtype=bool).tril
        steps = repeat(-F.softplus(rate[..., 0]), "b t -> b t s", s=x.shape[1])
        sums = steps.masked_fill(~below(-1), 0).cumsum(-2).masked_fill(~below(0), -torch.inf)
        return torch.einsum("btn,bsn,bts,bsp->btp", C, B, sums.exp(), u)


class MinGRU(nn.Module):
    """Its scan runs on logarithms, which are complex where a value is negative."""

    def __init__(self, dim):
        super().__init__()
        self.to_hidden_and_gate = nn.Linear(dim, 2 * dim, bias=False)

    def forward(self, x, prev_hidden=None):
        hidden, gate = self.to_hidden_and_gate(x).chunk(2, dim=-1)
        kept = (-F.softplus(gate)).cumsum(1)
        written = -F.softplus(-gate) + torch.complex(hidden.abs().log(), (hidden < 0) * math.pi)
        return (kept + torch.logcumsumexp(written - kept, dim=1)).exp().real


class RWKV(nn.Module):
    """RWKV-4, with a running maximum that keeps its exponentials small."""

    def __init__(self, width):
        super().__init__()
        self.time_shift, self.rkv = nn.ZeroPad2d((0, 0, 1, -1)), nn.Linear(width, 3 * width)
        self.mix, self.decay = nn.Parameter(torch.rand(width)), nn.Parameter(torch.randn(width))

    def forward(self, x):
        r, k, v = self.rkv(torch.lerp(x, self.time_shift(x), self.mix)).chunk(3, -1)
        k = k + self.decay.exp() * torch.arange(x.shape[1])[:, None]
        peak = torch.cummax(k, dim=1).values
        exponents = k[:, None] - peak[:, :, None]
        seen = torch.ones(x.shape[1], x.shape[1]).tril().bool()[..., None]
        weights = exponents.where(seen, -torch.inf).exp()
        return r.sigmoid() * (weights * v[:, None]).sum(2) / (0.1 + weights.sum(2))


class MatrixLSTM(nn.Module):
    """xLSTM's parallel form."""

    def __init__(self, width):
        super().__init__()
        self.qkv, self.gates = nn.Linear(width, 3 * width), nn.Linear(width, 2)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        write, forget = self.gates(x).split(1, -1)
        kept = F.logsigmoid(forget).cumsum(1)
        logs = kept - kept.mT + write.mT
        logs[torch.ones_like(logs, dtype=torch.bool).triu(1)] = -torch.inf
        peak, _ = torch.max(logs, dim=-1, keepdim=True)
        weights = q @ k.mT * torch.exp(logs - peak)
        y = weights / torch.maximum(weights.sum(-1, keepdim=True).abs(), torch.exp(-peak)) @ v
        return F.layer_norm(y, y.shape[-1:])


class LearnsAtTestTime(nn.Module):
    """As TTT and Titans: its state is a small network, which takes a step on each chunk."""

    def __init__(self, width, chunk=4):
        super().__init__()
        self.qkv, self.chunk = nn.Linear(width, 3 * width), chunk
        self.first = nn.Parameter(torch.randn(width, width) / width)

    def forward(self, x):
        def error(weights, k, v):
            return F.mse_loss(F.silu(k @ weights), v)

        weights, ys = self.first.expand(len(x), -1, -1), []
        for chunk in self.qkv(x).split(self.chunk, dim=1):
            q, k, v = chunk.chunk(3, -1)
            ys.append(F.silu(q @ weights))
            weights = weights - torch.func.vmap(torch.func.grad(error))(weights, k, v)
        return torch.cat(ys, 1)
