"""Training steps in PyTorch. It imports no JAX, so that its memory can be measured alone."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

EPSILON = 1e-6
_CALLS_BEFORE_CAPTURE = 3


class Sizes(NamedTuple):
    """Those of our model and its batch."""

    name: str
    layers: int
    width: int
    heads: int
    expand: int
    state_size: int
    mlp_ratio: float
    rope_base: float
    tokens: int
    answers: int
    batch: int
    time: int
    queries: int  # The positions of a row at which an answer is asked.
    precision: str  # As our `train.precision`.


def prepare(device: str, precision: str) -> None:
    """Lets a GPU multiply float32 matrices in TF32 exactly where we do."""
    if device != "cuda":
        return
    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch sees no GPU; install a build of it for CUDA")
    torch.set_float32_matmul_precision("highest" if precision == "float32" else "high")


class Graphed:
    """A function of no arguments, as a CUDA graph. The first call records it.

    A graph holds only addresses, so the function is kept too, and with it the tensors that it uses.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.graph: Any = None

    def __call__(self) -> Any:
        """Starts the recorded kernels. Returns the tensors that they write, always the same."""
        if self.graph is None:
            self._record()
        self.graph.replay()
        return self.outputs

    def _record(self) -> None:
        """Plain calls come first, in which kernels are tuned and an optimiser makes its state."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*capturable=True")
            for _ in range(_CALLS_BEFORE_CAPTURE):
                self.function()
        # By default, a call to CUDA from one of JAX's threads would spoil the recording.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self.outputs = self.function()
        self.graph = graph


def mlp(sizes: Sizes) -> nn.Module:
    """Our block's MLP, with the norm before it."""
    hidden = round(sizes.mlp_ratio * sizes.width)
    return nn.Sequential(
        nn.RMSNorm(sizes.width, EPSILON),
        nn.Linear(sizes.width, hidden),
        nn.GELU("tanh"),
        nn.Linear(hidden, sizes.width, False),
    )


class Model(nn.Module):
    """Some blocks, between an embedding and a readout like ours."""

    def __init__(self, blocks: nn.Module, sizes: Sizes) -> None:
        super().__init__()
        self.queries = sizes.queries
        self.trunk = nn.Sequential(nn.Embedding(sizes.tokens, sizes.width), blocks)
        self.head = nn.Sequential(
            nn.RMSNorm(sizes.width, EPSILON), nn.Linear(sizes.width, sizes.answers, False)
        )

    def forward(self, tokens: Any) -> Any:
        """The logits `[batch * queries, answers]` of each row's last tokens."""
        return self.head(self.trunk(tokens)[:, -self.queries :].flatten(0, 1))


def training_step(
    blocks: nn.Module, sizes: Sizes, device: str, graphed: bool = False
) -> Callable[[], Any]:
    """A function that starts a step of fused AdamW, and returns its loss.

    It reuses one batch, and so pays for no sampling. In bfloat16 the weights and the residual
    stream stay in float32, as ours do.
    """
    prepare(device, sizes.precision)
    tokens = torch.randint(sizes.tokens, (sizes.batch, sizes.time), device=device)
    targets = torch.randint(sizes.answers, (sizes.batch * sizes.queries,), device=device)
    model = Model(blocks, sizes).to(device)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, 1e-3, fused=True, capturable=graphed)
    is_narrow = sizes.precision == "bfloat16"

    def step() -> Any:
        optimizer.zero_grad()
        # A graph must record each cast of a weight, so none may come from a cache.
        with torch.autocast(device, torch.bfloat16, enabled=is_narrow, cache_enabled=False):
            loss = functional.cross_entropy(model(tokens), targets)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return loss.detach()

    return Graphed(step) if graphed else step


def train(models: Sequence[Callable[[], Any]], steps: int) -> None:
    """Calls the models' steps in turn. Reading the last losses waits for the device to finish."""
    for _ in range(steps):
        losses = [step() for step in models]
    if not torch.stack(losses).isfinite().all():
        raise RuntimeError("its loss is not finite, so its time means nothing")
