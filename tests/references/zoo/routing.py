"""Layers that send each token to some of their experts, memories or slots."""

import torch
import torch.nn.functional as F
from torch import nn


class MixtureOfMemories(nn.Module):
    """Each token writes to two linear memories and reads them. It keeps a loss that balances."""

    def __init__(self, width, memories=4):
        super().__init__()
        self.qkv, self.router = nn.Linear(width, 3 * width), nn.Linear(width, memories)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = self.router(x).softmax(-1)
        weights, chosen = torch.topk(scores, 2)
        weights = weights / weights.sum(-1, keepdim=True)
        writes = F.one_hot(chosen, scores.shape[-1]).sum(-2).float()
        reads = torch.zeros_like(scores).scatter_add(-1, chosen, weights)
        self.aux_loss = (writes.mean((0, 1)) * scores.mean((0, 1))).sum()
        return ((q @ k.mT) * (reads @ writes.mT)).tril() @ v


class MaskedExperts(nn.Module):
    """Each expert is given the tokens that a mask picks."""

    def __init__(self, width, experts=2):
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4), nn.GELU(), nn.Linear(4, width), nn.LayerNorm(width))
            for _ in range(experts)
        )

    def forward(self, x):
        weight, choice = self.router(x).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for n, expert in enumerate(self.experts):
            mask = choice == n
            y[mask] += weight[mask].unsqueeze(-1) * expert(x[mask])
        return y.cumsum(1)


class IndexedExperts(MaskedExperts):
    """As in Mixtral: each expert is given the tokens that `where` lists."""

    def forward(self, x):
        tokens = x.view(-1, x.shape[-1])
        self.logits = self.router(tokens)
        weights, chosen = self.logits.sigmoid().topk(1, dim=-1)
        y = torch.zeros_like(tokens)
        for n, expert in enumerate(self.experts):
            rows, rank = torch.where(chosen == n)
            given = tokens[None, rows].reshape(-1, x.shape[-1])
            y.index_add_(0, rows, expert(given) * weights[rows, rank, None])
        return y.view_as(x).cumsum(1)

    def get_auxiliary_loss(self):
        return 0.1 * self.logits.logsumexp(-1).square().mean()


class Slots(nn.Module):
    """A table with hard addresses. Its gate is soft in training, and hard in evaluation."""

    def __init__(self, width, slots=3):
        super().__init__()
        self.write, self.read = nn.Linear(width, slots), nn.Linear(width, slots)
        self.gate = nn.Linear(width, 1)

    def forward(self, x):
        table = x.new_zeros(len(x), self.read.out_features, x.shape[-1])
        rows, ys = range(len(x)), []
        slot, gate = self.write(x).argmax(-1), self.gate(x).sigmoid()
        gate = gate if self.training else gate.round()
        for t in range(x.shape[1]):
            table = table.clone()
            table[rows, slot[:, t]] = gate[:, t] * x[:, t]
            ys.append(self.read(x[:, t, None]).softmax(-1) @ table)
        return torch.cat(ys, dim=1)


class LastBoundary(nn.Module):
    """As in H-Net: each token copies the last one that began a chunk, with a straight-through."""

    def __init__(self, width):
        super().__init__()
        self.q, self.k = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        begins = (1 - F.cosine_similarity(self.q(x), self.k(x.roll(1, 1)), dim=-1)) / 2
        begins[:, 0] = 1
        last = ((begins > 0.5) * torch.arange(x.shape[1])).cummax(1)[0]
        sure = torch.where(begins > 0.5, begins, 1 - begins)
        return x.take_along_dim(last[..., None], 1) * (1 + sure - sure.detach())[..., None]


class ProductKeys(nn.Module):
    """A large table of values, of which two half keys find the best few."""

    def __init__(self, width, keys=4):
        super().__init__()
        self.query, self.values = nn.Linear(width, 2 * keys), nn.Embedding(keys**2, width)

    def forward(self, x):
        halves = self.query(x.cumsum(1)).unflatten(-1, (2, -1))
        scores, places = halves.topk(2)
        pairs = (scores[..., 0, :, None] + scores[..., 1, None, :]).flatten(-2)
        rows = (places[..., 0, :, None] * halves.shape[-1] + places[..., 1, None, :]).flatten(-2)
        best = pairs.argsort(dim=-1, descending=True)[..., :3]
        weights = pairs.gather(-1, best).softmax(-1)
        return (weights.unsqueeze(-1) * self.values(rows.gather(-1, best))).sum(-2)
