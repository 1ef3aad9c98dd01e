"""The same work in PyTorch and the libraries on it. They come with the `peers` extra."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from mambapy.mamba import Mamba, MambaConfig
from torch import nn
from torch.nn import functional
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge

from atrpp_jax.interventions.pairs import Pairs
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.models.config import ModelConfig
from benchmarks.torch_training import EPSILON, Sizes, recurrent_blocks, trainer

CHUNK_SIZES = (33, 20, 50, 99)  # Each covers 99 tokens with little or no padding.
_ROWS_PER_CALL = 33  # For the tuned patcher. Neither 11 nor 99 is quicker.


def bridge_with(model: Backbone, params: Params) -> Any:
    """A TransformerLens model that computes the same function as our model with these weights."""
    config = model.config
    head_size = config.width // config.heads
    bridge = TransformerBridge.boot_native(
        {
            "d_model": config.width,
            "d_head": head_size,
            "n_heads": config.heads,
            "n_layers": config.layers,
            "d_mlp": round(config.mlp_ratio * config.width),
            "act_fn": "gelu_new",
            "n_ctx": model.vocabulary.length,
            "d_vocab": len(model.vocabulary.parts),
            "d_vocab_out": model.vocabulary.answers,
            "normalization_type": "RMS",
            "eps": EPSILON,
            "positional_embedding_type": "rotary",
            "rotary_dim": head_size,
            "rotary_base": int(config.rope_base),
        },
        device="cpu",
    ).eval()
    # It rotates neighbouring channels together, where we pair the two halves of a head.
    order = np.arange(config.width).reshape(config.heads, 2, -1).swapaxes(1, 2).ravel()
    weights = {
        "tok_embed": params["embedding"]["table"],
        "ln_out": params["final_norm"]["scale"],
        "head": params["readout"]["kernel"].T,
    }
    biases = {}
    for layer in range(config.layers):
        block = params[f"blocks_{layer}"]
        kernels = {name: dense["kernel"].T for name, dense in block["mixer"].items()}
        named = {
            "ln1": block["mixer_norm"]["scale"],
            "ln2": block["mlp_norm"]["scale"],
            "attn.q": kernels["query"][order],
            "attn.k": kernels["key"][order],
            "attn.v": kernels["value"],
            "attn.o": kernels["output"],
            "mlp.fc_in": block["mlp"]["input"]["kernel"].T,
            "mlp.fc_out": block["mlp"]["output"]["kernel"].T,
        }
        weights |= {f"layers.{layer}.{name}": weight for name, weight in named.items()}
        biases[f"layers.{layer}.mlp.fc_in"] = block["mlp"]["input"]["bias"]
    for path, parameter in bridge.original_model.named_parameters():
        name, _, kind = path.replace("._original_component", "").rpartition(".")
        value = weights[name] if kind == "weight" else biases.get(name, np.zeros(parameter.shape))
        parameter.data = torch.tensor(np.ascontiguousarray(value), dtype=torch.float32)
    return bridge


def _long_tensor(array: Any) -> Any:
    return torch.tensor(np.asarray(array)).long()


def _scores(logits: Any, answers: Any) -> Any:
    """The log-probability of each row's answer, at its last token."""
    return logits[:, -1].log_softmax(-1)[torch.arange(len(logits)), answers]


@torch.no_grad()
def stock_grid(bridge: Any, pairs: Pairs) -> np.ndarray:
    """Patches the residual stream at each layer and position, with TransformerLens's own function.

    Returns the answer's mean log-probability over the pairs, as `[layers, positions]`.
    """
    clean, corrupted, _, answers = map(_long_tensor, pairs)
    _, cache = bridge.run_with_cache(clean)
    with contextlib.redirect_stderr(io.StringIO()):  # Its progress bar cannot be switched off.
        return patching.get_act_patch_resid_pre(
            bridge, corrupted, cache, lambda logits: _scores(logits, answers).mean()
        ).numpy()


@torch.no_grad()
def tuned_grid(bridge: Any, pairs: Pairs) -> np.ndarray:
    """Patches the residual stream at each layer and position, as fast as the library allows.

    Positions go along the batch, and the layers below a patch are skipped. Returns the answer's
    mean log-probability over the pairs, as `[layers, positions]`.
    """
    clean, corrupted, _, answers = map(_long_tensor, pairs)
    _, clean_cache = bridge.run_with_cache(clean)
    _, corrupted_cache = bridge.run_with_cache(corrupted)
    count, time = clean.shape
    grid = torch.zeros(len(bridge.blocks), time)
    masks = torch.eye(time, dtype=torch.bool)[..., None]
    for layer, pair in np.ndindex(len(grid), count):
        clean_input = clean_cache["resid_pre", layer][pair]
        corrupted_input = corrupted_cache["resid_pre", layer][pair]
        for rows in torch.arange(time).split(_ROWS_PER_CALL):
            x = torch.where(masks[rows], clean_input, corrupted_input)
            for block in list(bridge.blocks)[layer:]:
                output = block(x)
                x = output[0] if isinstance(output, tuple) else output
            logits = bridge.unembed(bridge.ln_final(x[:, -1:]))
            grid[layer, rows] += _scores(logits, answers[pair]) / count
    return grid.numpy()


class _Block(nn.Module):
    """Our Transformer's block in PyTorch: attention with rotary positions, and an MLP."""

    def __init__(self, config: ModelConfig, length: int) -> None:
        super().__init__()
        width = config.width
        half = width // config.heads // 2  # Of a head's channels.
        hidden = round(config.mlp_ratio * width)
        angles = torch.arange(length)[:, None] * config.rope_base ** -(torch.arange(half) / half)
        self.heads = config.heads
        self.cos, self.sin = angles.cos(), angles.sin()
        self.inputs = nn.Sequential(nn.RMSNorm(width, EPSILON), nn.Linear(width, 3 * width, False))
        self.output = nn.Linear(width, width, False)
        self.mlp = nn.Sequential(
            nn.RMSNorm(width, EPSILON),
            nn.Linear(width, hidden),
            nn.GELU("tanh"),
            nn.Linear(hidden, width, False),
        )

    def forward(self, x: Any) -> Any:
        """The residual stream `[batch, time, width]` after this block."""
        projected = self.inputs(x).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)  # Each is [batch, heads, time, size].
        y = functional.scaled_dot_product_attention(
            self._rotate(query), self._rotate(key), value, is_causal=True
        )
        x = x + self.output(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x)

    def _rotate(self, x: Any) -> Any:
        first, second = x.chunk(2, -1)
        return torch.cat(
            [first * self.cos - second * self.sin, first * self.sin + second * self.cos], -1
        )


def trainers(config: ModelConfig, sizes: Sizes, steps: int) -> dict[str, Callable[[], object]]:
    """By name, each form of a model like ours, as a function that trains it for `steps` steps."""
    bodies: dict[str, nn.Module]
    if config.name == "transformer":
        bodies = {
            form: nn.Sequential(*(_Block(config, sizes.time) for _ in range(config.layers)))
            for form in ("pytorch", "compiled")
        }
        bodies["compiled"].compile()
    elif config.name == "mamba":
        state = {"d_state": config.state_size, "expand_factor": config.expand}
        bodies = {"mambapy": Mamba(MambaConfig(config.width, config.layers, pscan=True, **state))}
    else:
        bodies = {f"chunks of {size}": recurrent_blocks(sizes, size) for size in CHUNK_SIZES}
        bodies["compiled"] = recurrent_blocks(sizes, CHUNK_SIZES[0], compiled=True)
    return {name: trainer(body, sizes, steps) for name, body in bodies.items()}
