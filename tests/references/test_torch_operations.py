"""Each form of an operation runs on one row of a batch, so that a group is one program."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import atrpp_jax
from atrpp_jax.models.config import ModelConfig

SIZE = 6
PLACES = torch.tensor([[0, 2, 2, 5], [3, 2, 1, 1], [4, 0, 2, 5]])  # Some are hit twice.
DISTINCT = torch.tensor([[5, 0], [1, 4], [2, 3]])
TRIANGLE = torch.ones(SIZE, SIZE, dtype=torch.bool).tril()


def assigned(x, where, values):
    y = x.clone()
    y[where] = values
    return y


def tied(x):
    """Whole numbers, so that many are equal, with the gradient of x."""
    return x - x.detach() + x.detach().round()


def positive_definite(x):
    return x @ x.mT + torch.eye(SIZE)


def as_complex(x):
    return torch.complex(x, x.flip(0).T)


def reduced(how, include_self):
    return lambda x: x.scatter_reduce(1, PLACES, x.T[:3, :4].sin(), how, include_self=include_self)


GROUPS = {
    "order": {
        "topk": lambda x: x.topk(2, dim=0).values * x.topk(2, dim=0).indices,
        "smallest": lambda x: torch.mul(*x.topk(3, largest=False)),
        "sort": lambda x: torch.mul(*x.sort(0)),
        "stable sort": lambda x: torch.mul(*tied(x).sort(descending=True, stable=True)),
        "kthvalue": lambda x: torch.mul(*x.kthvalue(2, 0, keepdim=True)),
        "cummax": lambda x: torch.add(*tied(x).cummax(-1)),
        "cummin": lambda x: torch.add(*tied(x).cummin(0)),
        "argmin": lambda x: x * x.argmin(0),
        "searchsorted": lambda x: x * torch.searchsorted(tied(x).sort().values, tied(x.flip(0))),
        "bucketize": lambda x: x * torch.bucketize(tied(x), torch.arange(-1.0, 2), right=True),
    },
    "scatters": {
        "source": lambda x: x.scatter(1, DISTINCT, x.T[:3, :2].sin()),
        "larger source": lambda x: x.scatter(1, DISTINCT, x.T.detach()),
        "number": lambda x: x.scatter(0, PLACES, 2.5),
        "added number": lambda x: x * x.detach().scatter(-1, PLACES, 2, reduce="add"),
        "add": lambda x: x.scatter_add(0, PLACES, x.T[:3, :4].sin()),
        **{
            f"{how}, {include_self=}": reduced(how, include_self)
            for how in ("sum", "mean", "amax", "amin")
            for include_self in (True, False)
        },
        "index_add": lambda x: x.index_add(1, PLACES[0], x[:, :4].sin(), alpha=2),
        "index_copy": lambda x: x.index_copy(0, DISTINCT[0], x[:2].sin()),
        "index_fill": lambda x: x.index_fill(1, DISTINCT[0], -1),
        "accumulate": lambda x: x.index_put((PLACES[0], PLACES[0]), x[0, :4], accumulate=True),
        "from the end": lambda x: assigned(x, (slice(None), [-1, 0]), x[None, :, 2:4].sin()),
        "diagonal": lambda x: x.diagonal_scatter(x[0, 2:].sin(), -2),
        "fill_diagonal_": lambda x: x.clone().fill_diagonal_(3),
        "as_strided": lambda x: x.sin().as_strided((3, 2, 4), (6, 12, 1), 1),
    },
    "masks": {
        "number": lambda x: assigned(x, x > 0, 7),
        "rows": lambda x: assigned(x, x[:, 0] > 0, x[0].sin()),
        "columns": lambda x: assigned(x, (slice(None), x[0] > 0), x[:, :1].sin()),
        "chosen": lambda x: assigned(x, x > 0, x[x > 0].sqrt()),
        "chosen columns": lambda x: assigned(x, (..., x[0] > 0), x[:, x[0] > 0].softmax(0)),
        "none chosen": lambda x: assigned(x, x > 99, (x[x > 99] - 99).sqrt() + x[0, 0]),
        "all chosen": lambda x: assigned(x, x < 99, x.T[x < 99].sin()),
        "mask and places": lambda x: assigned(x, (x[0] > 0, x.argmax(1)[x[0] > 0]), -3),
        "known count": lambda x: assigned(x, x == x.amax(1, keepdim=True), x[0].sin()),
        "masked_scatter": lambda x: x.masked_scatter(x[0] > 0, x.T.sin()),
        "fixed mask": lambda x: assigned(x, TRIANGLE, x[TRIANGLE].cumsum(0)),
        "fixed branch": lambda x: x * int(TRIANGLE.data.sum()) if TRIANGLE[1, 0] else x,
    },
    "windows": {
        "unfold": lambda x: x.unfold(0, 3, 2),
        "F.unfold": lambda x: F.unfold(x[None, None], (2, 3), dilation=(2, 1), stride=2),
        "F.fold": lambda x: F.fold(x[None], (1, 8), (1, 3)),
        "max_pool": lambda x: torch.add(*F.max_pool1d(tied(x), 3, 2, 1, 1, True, True)),
        "dilated pool": lambda x: F.max_pool2d(x[None], 2, 1, dilation=(1, 2)),
        "avg_pool": lambda x: F.avg_pool1d(x, 3, 2, 1, ceil_mode=True),
        "without padding": lambda x: F.avg_pool1d(x, 4, 1, 2, count_include_pad=False),
        "transposed": lambda x: F.conv_transpose1d(x[:2], x.view(2, 6, 3), None, 2, 1, 1, 1, 2),
    },
    "linear algebra": {
        "inv": lambda x: torch.linalg.inv(positive_definite(x) + x),
        "complex inv": lambda x: torch.inverse(as_complex(x) + 4 * torch.eye(SIZE)),
        "solve": lambda x: torch.linalg.solve(positive_definite(x) + x, x[:2], left=False),
        "cholesky": lambda x: torch.cholesky_solve(x, torch.linalg.cholesky(positive_definite(x))),
        "triangular": lambda x: torch.linalg.solve_triangular(x.exp(), x.view(3, 6, 2), upper=True),
        "older form": lambda x: torch.triangular_solve(x, x.T, False, True, True)[0],
        "addmv": lambda x: torch.addmv(x[0], x, x[1], beta=2),
        "cdist": lambda x: torch.cdist(x, x[:2], p=1) + torch.cdist(x, x[:2]),
        "largest": lambda x: x.norm(torch.inf, dim=0),
        "var_mean": lambda x: torch.mul(*torch.var_mean(x, 1, correction=0)),
    },
    "entries": {
        **{
            name: lambda x, name=name: getattr(torch, name)(x.sigmoid())
            for name in ("asinh", "atanh", "digamma", "erfc", "erfinv", "lgamma", "log10")
        },
        "acosh": lambda x: torch.acosh(2 + x.abs()) + x.trunc(),
        "pairs": lambda x: x.hypot(x.T) + x.fmod(0.7) + x.copysign(x.T) + x.fmax(x.T + 1),
        "bits": lambda x: (
            x * ((x.argmax(0) << 2) ^ (x.argmax(1) >> 1)) * (x > 0).logical_xor(x > 1)
        ),
        "hardtanh": lambda x: F.hardtanh(tied(x)) + F.relu6(x),
        "complex": lambda x: (
            as_complex(x).sgn() * as_complex(x).log() / as_complex(x).sqrt().conj()
        ),
        "complex sums": lambda x: as_complex(x).cumprod(0) + as_complex(x).cumsum(1).tanh(),
        "complex product": lambda x: as_complex(x).mH @ as_complex(x) / as_complex(x).norm(),
        "complex parts": lambda x: assigned(as_complex(x), x > 0, 2j).imag,
    },
}


class OneOnEachRow(torch.nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions, self.scale = functions, torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        rows = []
        for function, row in zip(self.functions, x * self.scale, strict=False):
            result = function(row)
            entries = (torch.view_as_real(result) if result.is_complex() else result).flatten()
            rows.append(F.pad(entries, (0, -len(entries) % SIZE**2)).view(-1, SIZE, SIZE).sum(0))
        return torch.stack(rows)


@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
@pytest.mark.parametrize("group", GROUPS)
def test_outputs_and_gradients_equal_those_of_pytorch(group):
    names, functions = zip(*GROUPS[group].items(), strict=True)
    x, direction = np.random.RandomState(0).randn(2, len(names), SIZE, SIZE).astype(np.float32)
    inputs = torch.tensor(x, requires_grad=True)
    outputs = OneOnEachRow(functions)(inputs)
    outputs.backward(torch.tensor(direction))

    mixer = atrpp_jax.from_torch(lambda width: OneOnEachRow(functions))(ModelConfig(width=SIZE))

    @jax.jit
    def translated(x):
        variables = {"params": {"torch": {"scale": np.ones((), np.float32)}}}
        y, backward = jax.vjp(lambda x: mixer.apply(variables, x, None)[0], x)
        return y, *backward(direction)

    for ours, theirs in zip(translated(x), (outputs.detach(), inputs.grad), strict=True):
        pairs = zip(names, np.asarray(ours), theirs.numpy(), strict=True)
        assert [name for name, a, b in pairs if not abs(a - b).max() < 1e-4 * abs(b).max()] == []
