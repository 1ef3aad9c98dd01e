"""Mixers as their authors would write them in PyTorch, for the adapter to translate."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.references.zoo.recurrences import InvertedDelta


class Attention(nn.Module):
    def __init__(self, d_model, heads=2, fused=False, dropout=0.0, layer_idx=None, **unused):
        super().__init__()
        self.heads, self.fused, self.dropout = heads, fused, nn.Dropout(dropout)
        self.qkv, self.out = nn.Linear(d_model, 3 * d_model), nn.Linear(d_model, d_model)
        self.norm, self.site_keys = nn.LayerNorm(d_model), nn.Identity()
        half = d_model // heads // 2
        self.register_buffer("rates", 100.0 ** -(torch.arange(half) / half), persistent=False)

    def forward(self, x):
        batch, time, _ = x.shape
        q, k, v = self.qkv(self.norm(x)).view(batch, time, 3, self.heads, -1).unbind(2)
        turns = torch.polar(torch.ones(1), torch.arange(time)[:, None, None] * self.rates)

        def rotated(a):
            pairs = torch.view_as_complex(a.reshape(*a.shape[:-1], -1, 2))
            return torch.view_as_real(pairs * turns).flatten(-2)

        q, k, v = (a.transpose(1, 2) for a in (rotated(q), rotated(self.site_keys(k)), v))
        if self.fused:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            future = torch.ones(time, time, dtype=torch.bool, device=x.device).triu(1)
            scores = torch.einsum("bhtd,bhsd->bhts", q, k).masked_fill(future, float("-inf"))
            y = self.dropout((scores / q.shape[-1] ** 0.5).softmax(-1)) @ v
        return self.out(y.transpose(1, 2).reshape(x.shape))


class Lookup(nn.Module):
    """Head n takes its keys from n + 1 tokens back, so it learns to read a record in few steps."""

    def __init__(self, width, heads=2):
        super().__init__()
        self.heads, self.qkv, self.site_keys = heads, nn.Linear(width, 3 * width), nn.Identity()

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        earlier = [F.pad(k[:, :, n], (0, 0, n + 1, 0))[:, : x.shape[1]] for n in range(self.heads)]
        k = torch.stack(earlier, 2)
        q, k, v = (part.transpose(1, 2) for part in (q, self.site_keys(k), v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


class PadsItself(InvertedDelta):
    def forward(self, x):
        time = x.shape[1]
        return super().forward(F.pad(x, (0, 0, 0, -time % self.size)))[:, :time]


class GatedDelta(nn.Module):
    """A loop over tokens that writes its outputs in place, after a depthwise convolution."""

    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv1d(width, width, 3, groups=width, padding=2)
        self.to_all, self.norm = nn.Linear(width, 3 * width + 2), nn.RMSNorm(width)

    def forward(self, x):
        batch, time, width = x.shape
        mixed = F.silu(self.conv(x.mT)[..., :time].mT)
        q, k, v, decay, strength = self.to_all(mixed).split([width] * 3 + [1, 1], -1)
        k, state, y = F.normalize(k, dim=-1), torch.zeros(batch, width, width), torch.empty_like(x)
        for t in range(time):
            state = state * torch.exp(-F.softplus(decay[:, t, None]))
            error = v[:, t] - (k[:, t, None] @ state).squeeze(1)
            state = state + k[:, t, :, None] * (strength[:, t].sigmoid() * error)[:, None]
            y[:, t] = ((F.elu(q[:, t, None]) + 1) @ state)[:, 0]
        return self.norm(y), state


class LongConvolution(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.log_rate = nn.Parameter(torch.randn(width))
        self.short, self.norm = nn.Conv1d(width, 2 * width, 2), nn.GroupNorm(2, width)

    def forward(self, x):
        time = x.shape[1]
        u, gate = self.short(F.pad(x.transpose(1, 2), (1, 0))).chunk(2, 1)
        taps = torch.exp(F.logsigmoid(self.log_rate)[:, None] * torch.arange(time))
        spectrum = torch.fft.rfft(u, n=2 * time) * torch.fft.rfft(taps, n=2 * time)
        y = (torch.fft.irfft(spectrum, n=2 * time)[..., :time] * F.gelu(gate)).permute(0, 2, 1)
        y = self.norm(y.reshape(-1, y.shape[-1])).view(x.shape)
        return y.clamp(-2, 2) / (1 + y.abs().amax(-1, keepdim=True).detach())


class LinearAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)

    def forward(self, x, carry):
        q, k, v = self.qkv(x).chunk(3, -1)
        states = (k[..., None] * v[..., None, :]).cumsum(1)
        if carry is not None:
            states = states + carry["state"][:, None]
        return 0.1 * (q[..., None] * states).sum(-2), {"state": states[:, -1]}


class Applies(nn.Module):
    def __init__(self, width, function):
        super().__init__()
        self.inner, self.function = nn.Linear(width, width), function

    def forward(self, x):
        return self.function(self.inner(x))


class Gated(nn.Module):
    """Its gate is soft in training, and hard in evaluation."""

    def __init__(self, width):
        super().__init__()
        self.gate = nn.Linear(width, width)

    def forward(self, x):
        scores = self.gate(x)
        return ((scores.sigmoid() if self.training else (scores > 0).float()) * x).cumsum(1)


class Folded(nn.Module):
    """It multiplies its two factors once, when it is told to evaluate."""

    def __init__(self, width):
        super().__init__()
        self.down, self.up = (
            nn.Parameter(torch.randn(width, 2)),
            nn.Parameter(torch.randn(2, width)),
        )

    def train(self, mode=True):
        self.product = None if mode else self.down @ self.up
        return super().train(mode)

    def forward(self, x):
        return x @ self.down @ self.up if self.training else x @ self.product


class Diagonal(nn.Module):
    """A linear recurrence with complex parameters, as in S4D and the LRU."""

    def __init__(self, width):
        super().__init__()
        self.rate = nn.Parameter(torch.complex(-torch.rand(width), torch.arange(width) / 3))
        self.into = nn.Linear(width, width, dtype=torch.complex64)
        self.out = nn.Parameter(torch.randn(width, dtype=torch.complex64))

    def forward(self, x):
        time = x.shape[1]
        u, taps = self.into(x.to(torch.complex64)), (self.rate * torch.arange(time)[:, None]).exp()
        spectrum = torch.fft.fft(u, 2 * time, 1) * torch.fft.fft(taps, 2 * time, 0)
        y = torch.fft.ifft(spectrum, dim=1)[:, :time] * self.out.conj()
        return y.real + y.conj().imag * self.out.angle() + y.abs()


class Table(nn.Module):
    """It fills a buffer, a tensor and an attribute when a sequence is longer than any before."""

    def __init__(self):
        super().__init__()
        self.register_buffer("angles", torch.zeros(64, 1), persistent=False)
        self.sines, self.ramps, self.known = torch.zeros(64, 1), {}, 0

    def forward(self, time):
        if time > self.known:
            self.angles[:time] = torch.arange(time)[:, None]
            self.sines[:time].copy_(self.angles[:time].sin())
            self.known = time
        if time not in self.ramps:
            self.ramps[time] = torch.arange(time)[:, None] / 10
        return self.angles[:time].cos() + 2 * self.sines[:time] + self.ramps[time]


class Cached(nn.Module):
    def __init__(self, width, table=None):
        super().__init__()
        self.inner, self.table = nn.Linear(width, width), table or Table()

    def forward(self, x):
        x *= self.table(x.shape[1])
        return self.inner(x).cumsum(1)


class Annealed(Gated):
    def __init__(self, width):
        super().__init__(width)
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x * (2 if self.steps > 1000 else 1))


class CountsEvaluations(Gated):
    def __init__(self, width):
        super().__init__(width)
        self.calls = {"eval": 0}

    def forward(self, x):
        self.calls["eval"] += not self.training
        return super().forward(x / (1 + self.calls["eval"] // 1000))


class ScaledOnce(Gated):
    scale = None

    def forward(self, x):
        if self.scale is None:
            self.scale = x.detach().abs().mean()
        return super().forward(x / self.scale)


class RunningMean(Gated):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, x):
        y = super().forward(x - self.mean)
        self.mean.lerp_(x.detach().mean((0, 1)), 0.1)
        return y


class Stretched(Gated):
    """Its angles are scaled to the longest sequence that it has seen."""

    longest = 0

    def forward(self, x):
        self.longest = max(self.longest, x.shape[1])
        return super().forward(x * (torch.arange(x.shape[1])[:, None] / self.longest).cos())


class Renormalised(Gated):
    def forward(self, x):
        self.gate.weight.data = F.normalize(self.gate.weight.data)
        return super().forward(x)


class Clipped(Gated):
    def forward(self, x):
        self.gate.weight.data.clamp_(-5, 5)
        return super().forward(x)


class Features(Gated):
    def __init__(self, width):
        super().__init__(width)
        self.features = nn.Parameter(torch.randn(width, width), requires_grad=False)

    def forward(self, x):
        return super().forward(x @ self.features)


class Centred(Gated):
    def forward(self, x):
        return super().forward(x - x.mean(1, keepdim=True) if self.training else x)


class Encoder(nn.Module):
    """After `eval()`, PyTorch may run this layer as one fused operation."""

    def __init__(self, width):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(width, 2, 8, dropout=0, batch_first=True)

    def forward(self, x):
        future = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return self.layer(x, future, is_causal=True)


class Scaled(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.values = nn.Parameter(torch.as_tensor(values).to(torch.complex64))

    def forward(self, x):
        return x * self.values.abs().mean()
