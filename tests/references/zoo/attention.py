"""Softmax attention, dense and sparse."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import nn


def in_heads(projected, heads, parts=3):
    return rearrange(projected, "b t (n h d) -> n b h t d", n=parts, h=heads)


def joined(y):
    return rearrange(y, "b h t d -> b t (h d)")


def rotate_half(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


@dataclass
class GPTConfig:
    n_embd: int
    n_head: int = 2
    block_size: int = 32
    dropout: float = 0.0


class NanoAttention(nn.Module):
    """As in nanoGPT: a config object, and a triangle in a buffer."""

    def __init__(self, config):
        super().__init__()
        self.config, size = config, config.block_size
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj, self.drop = nn.Linear(config.n_embd, config.n_embd), nn.Dropout(config.dropout)
        self.register_buffer("bias", torch.tril(torch.ones(size, size)).view(1, 1, size, size))

    def forward(self, x):
        B, T, C = x.size()
        parts = self.c_attn(x).split(C, dim=2)
        q, k, v = (part.view(B, T, self.config.n_head, -1).transpose(1, 2) for part in parts)
        weights = (q @ k.transpose(-2, -1)) / math.sqrt(k.size(-1))
        weights = F.softmax(weights.masked_fill(self.bias[:, :, :T, :T] == 0, -math.inf), dim=-1)
        y = (self.drop(weights) @ v).transpose(1, 2).contiguous().view(B, T, C)
        return self.drop(self.c_proj(y))


class GrowingRotary(nn.Module):
    """Its tables are buffers, which it registers again for a longer sequence."""

    def __init__(self, size, length=4):
        super().__init__()
        self.register_buffer("inv_freq", 100 ** -(torch.arange(0, size, 2) / size))
        self.fill(length)

    def fill(self, length):
        self.longest = length
        steps = torch.arange(length).type_as(self.inv_freq)
        angles = torch.outer(steps, self.inv_freq).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, x):
        time = x.shape[-2]
        if time > self.longest:
            self.fill(time)
        return x * self.cos[:time] + rotate_half(x) * self.sin[:time]


class GroupedQueries(nn.Module):
    """As in Llama."""

    def __init__(self, width):
        super().__init__()
        self.q, self.kv = nn.Linear(width, width), nn.Linear(width, width)
        self.rotary, self.norm = GrowingRotary(width // 2), nn.RMSNorm(width // 2)

    def forward(self, x, attention_mask=None, **kwargs):
        (q,), (k, v) = in_heads(self.q(x), 2, 1), in_heads(self.kv(x), 1, 2)
        q, k = self.rotary(self.norm(q)), self.rotary(k).repeat_interleave(2, dim=1)
        v = repeat(v, "b 1 t d -> b 2 t d")
        return joined(F.scaled_dot_product_attention(q, k, v, is_causal=True)), None


class CountingRotary(nn.Module):
    """Its rates are a frozen parameter, and a buffer says how much of its table is filled."""

    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.rates = nn.Parameter(50 ** -torch.linspace(0, 1, width // 2), requires_grad=False)
        self.register_buffer("table", torch.zeros(32, width // 2), persistent=False)
        self.register_buffer("filled", torch.tensor(0), persistent=False)

    def forward(self, x):
        time = x.shape[1]
        if time > self.filled.item():
            self.table[:time] = torch.einsum("t,f->tf", torch.arange(time).float(), self.rates)
            self.filled.copy_(time)
        turns = torch.exp(1j * self.table[:time])
        q, k, v = self.qkv(x).chunk(3, -1)
        q, k = (torch.complex(a[..., ::2], a[..., 1::2]) * turns for a in (q, k))
        scores = (q @ k.conj().mT).real + torch.full((time, time), -math.inf).triu_(1)
        return scores.softmax(-1) @ v


@lru_cache
def distances(time, device):
    steps = torch.arange(time, device=device)
    return steps[:, None] - steps


class Alibi(nn.Module):
    """A function remembers its table, and the future is masked by assignment."""

    def __init__(self, width):
        super().__init__()
        self.qkv, self.slopes = nn.Linear(width, 3 * width), torch.tensor([0.5, 0.25])

    def forward(self, x):
        q, k, v = in_heads(self.qkv(x), 2)
        back = distances(x.shape[1], x.device)
        scores = q @ k.mT
        scores -= self.slopes.to(x.device)[:, None, None] * back
        scores[:, :, back < 0] = float("-inf")
        return joined(scores.softmax(-1) @ v)


class SlidingWindow(nn.Module):
    def __init__(self, width, window=3):
        super().__init__()
        self.qkv, self.window = nn.Linear(width, 3 * width), window
        self.offsets = nn.Parameter(torch.randn(window))

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        k, v = (F.pad(a, (0, 0, self.window - 1, 0)).unfold(1, self.window, 1) for a in (k, v))
        is_real = F.pad(torch.ones(x.shape[1]), (self.window - 1, 0)).unfold(0, self.window, 1) > 0
        scores = torch.einsum("btd,btdw->btw", q, k) + self.offsets
        weights = torch.where(is_real, scores, torch.finfo(x.dtype).min).softmax(-1)
        return torch.einsum("btw,btdw->btd", weights, v)


class TopKeys(nn.Module):
    """Each query keeps its k best keys, so it needs k tokens."""

    def __init__(self, width, k=3):
        super().__init__()
        self.qkv, self.k = nn.Linear(width, 3 * width), k

    def forward(self, x):
        q, k, v = in_heads(self.qkv(x), 2)
        scores = (q @ k.mT).masked_fill_(distances(x.shape[1], x.device) < 0, -math.inf)
        best, places = scores.topk(self.k, dim=-1)
        weights = torch.zeros_like(scores).scatter_(-1, places, best.softmax(-1))
        return joined(weights @ v)


class BlockMixture(nn.Module):
    """As MoBA: a query reads its own block, and the earlier one whose mean key fits it best."""

    def __init__(self, width, block=2):
        super().__init__()
        self.qkv, self.block = nn.Linear(width, 3 * width), block

    def forward(self, x):
        q, k, v = in_heads(self.qkv(x), 2)
        time = x.shape[1]
        with torch.no_grad():
            gate = q @ torch.stack([part.mean(2) for part in k.split(self.block, 2)], -1)
            for n in range(gate.shape[-1]):
                gate[:, :, : n * self.block, n] = -math.inf
                gate[:, :, n * self.block : (n + 1) * self.block, n] = math.inf
            chosen = gate.topk(min(2, gate.shape[-1]), sorted=False).indices
        reads = torch.zeros(gate.shape, dtype=torch.bool).scatter_(-1, chosen, True)
        reads = reads.repeat_interleave(self.block, -1)[..., :time]
        reads &= torch.ones(time, time, dtype=torch.bool).tril()
        return joined(F.scaled_dot_product_attention(q, k, v, attn_mask=reads))


class Compressed(nn.Module):
    """As a branch of NSA: a query reads the finished blocks, of which the first ones have none."""

    def __init__(self, width, block=2):
        super().__init__()
        self.qkv, self.block = nn.Linear(width, 3 * width), block

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        k, v = F.avg_pool1d(k.mT, self.block).mT, F.max_pool1d(v.mT, self.block).mT
        ends = (torch.arange(k.shape[1]) + 1) * self.block
        finished = ends <= torch.arange(x.shape[1])[:, None]
        return F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None], finished)[:, 0]


class Sparsemax(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.bias = nn.Linear(width, 3 * width), nn.Embedding(4, 1)
        self.register_buffer("bounds", torch.tensor([0, 1, 3]))

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        back = distances(x.shape[1], x.device)
        scores = q @ k.mT + self.bias(torch.bucketize(back, self.bounds)).squeeze(-1)
        scores = scores.masked_fill(back < 0, -1e9)
        ordered, _ = torch.sort(scores, dim=-1, descending=True)
        excess = ordered.cumsum(-1) - 1
        support = (ordered * torch.arange(1, x.shape[1] + 1) > excess).sum(-1, keepdim=True)
        return torch.relu(scores - excess.gather(-1, support - 1) / support) @ v


class StickBreaking(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = -torch.cdist(q, k)
        rows, columns = torch.triu_indices(x.shape[1], x.shape[1])
        scores = scores.clone()
        scores[:, rows, columns] = -1e4
        left = F.logsigmoid(-scores)
        return torch.exp(F.logsigmoid(scores) + left.flip(-1).cumsum(-1).flip(-1) - left) @ v
