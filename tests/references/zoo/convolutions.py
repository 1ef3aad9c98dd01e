"""Long convolutions, and recurrences with complex states."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def fft_conv(u, kernel):
    size = 2 * u.shape[-1]
    spectrum = torch.fft.rfft(u, n=size) * torch.fft.rfft(kernel, n=size) / size
    return torch.fft.irfft(spectrum, n=size, norm="forward")[..., : u.shape[-1]]


class S4D(nn.Module):
    def __init__(self, d_model, d_state=3):
        super().__init__()
        self.log_dt = nn.Parameter(torch.rand(d_model) - 2)
        self.C = nn.Parameter(torch.view_as_real(torch.randn(d_model, d_state, dtype=torch.cfloat)))
        self.log_A_real = nn.Parameter(torch.full((d_model, d_state), math.log(0.5)))
        self.register_buffer("A_imag", math.pi * torch.arange(d_state).expand(d_model, -1))
        self.output = nn.Sequential(nn.GELU(), nn.Conv1d(d_model, 2 * d_model, 1), nn.GLU(dim=-2))

    def forward(self, u, **kwargs):
        A = -torch.exp(self.log_A_real) + 1j * self.A_imag
        dtA = A * self.log_dt.exp().unsqueeze(-1)
        C = torch.view_as_complex(self.C) * (dtA.exp() - 1) / A
        powers = torch.exp(dtA.unsqueeze(-1) * torch.arange(u.size(1)))
        kernel = 2 * torch.einsum("hn, hnl -> hl", C, powers).real
        return self.output(fft_conv(u.transpose(-1, -2), kernel)).transpose(-1, -2), None


class LRU(nn.Module):
    """A scan that doubles its reach, and writes its complex states in place."""

    def __init__(self, width, size=4):
        super().__init__()
        self.nu_log, self.theta_log = (nn.Parameter(-torch.rand(size)) for _ in range(2))
        self.B = nn.Parameter(torch.randn(size, width, dtype=torch.cfloat) / width)
        self.C_re, self.C_im = (nn.Parameter(torch.randn(width, size)) for _ in range(2))

    def forward(self, x):
        rate = torch.polar(torch.exp(-self.nu_log.exp()), self.theta_log.exp())
        states = torch.sqrt(1 - rate.abs() ** 2) * F.linear(x.to(self.B.dtype), self.B)
        for level in range(math.ceil(math.log2(x.shape[1]))):
            reach = 2**level
            states[:, reach:] += rate**reach * states[:, :-reach].clone()
        return (states @ torch.complex(self.C_re, self.C_im).T).real


class Hyena(nn.Module):
    """A network of the position gives its filter, which is cached in evaluation."""

    def __init__(self, d_model, l_max=32):
        super().__init__()
        self.in_proj, self.cached = nn.Linear(d_model, 3 * d_model), {}
        self.filter = nn.Sequential(nn.Linear(3, 4), nn.Mish(), nn.Linear(4, d_model))
        times = torch.linspace(0, 1, l_max)[:, None]
        waves = torch.exp(-2j * math.pi * times)
        self.register_buffer("places", torch.cat([times, waves.real, waves.imag], -1))

    def taps(self, length):
        if self.training or length not in self.cached:
            fading = torch.hamming_window(64)[32 : 32 + length]
            self.cached[length] = self.filter(self.places[:length]).T * fading
        return self.cached[length]

    def forward(self, x):
        before, after, v = self.in_proj(x).mT.chunk(3, dim=1)
        return (fft_conv(v * before, self.taps(x.shape[1])) * after).mT


class DenseStateSpace(nn.Module):
    """A full matrix, made discrete by its exponential, and a Krylov sequence for the kernel."""

    def __init__(self, width, size=3):
        super().__init__()
        self.A = nn.Parameter(torch.randn(size, size) / size - torch.eye(size))
        self.B, self.C = (nn.Parameter(torch.randn(size, width)) for _ in range(2))

    def forward(self, x):
        step, time = torch.matrix_exp(0.5 * self.A), x.shape[1]
        taps = [(self.C * (torch.matrix_power(step, n) @ self.B)).sum(0) for n in range(time)]
        kernel = torch.stack(taps[::-1], -1).unsqueeze(1)
        return F.conv1d(F.pad(x.mT, (time - 1, 0)), kernel, groups=x.shape[-1]).mT


class Hourglass(nn.Module):
    """A dilated convolution under weight normalisation, down to half the length and up again."""

    def __init__(self, width):
        super().__init__()
        self.down = nn.utils.parametrizations.weight_norm(nn.Conv1d(width, 4, 2, 2, dilation=2))
        self.up, self.act = nn.ConvTranspose1d(4, width, 2, stride=2, groups=2), nn.PReLU()

    def forward(self, x):
        short = self.act(self.down(F.pad(x.mT, (2, 0), mode="replicate")))
        return self.up(short)[..., : x.shape[1]].mT
