"""The patching grid in TransformerLens."""

from __future__ import annotations

import contextlib
import io
from typing import Any

import numpy as np
import torch
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge

from atrpp_jax.interventions.pairs import Pairs
from atrpp_jax.models.backbone import Backbone, Params
from benchmarks.torch_training import EPSILON, prepare

# For the tuned patcher. On a CPU, neither 11 nor 99 is quicker. A GPU takes a layer's all at once.
_ROWS_PER_CALL = {"cpu": 33, "cuda": 4096}


def bridge_with(model: Backbone, params: Params, device: str) -> Any:
    """A TransformerLens model that computes the same function as our model with these weights."""
    prepare(device, "float32")  # Our patching never uses TF32 either.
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
        device=device,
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
        parameter.data = parameter.new_tensor(np.ascontiguousarray(value))
    return bridge


def _tensors(pairs: Pairs, bridge: Any) -> list[Any]:
    return [torch.tensor(np.asarray(x), device=bridge.cfg.device).long() for x in pairs]


def _scores(logits: Any, answers: Any) -> Any:
    """The log-probability of each row's answer, at its last token."""
    return logits[:, -1].log_softmax(-1).gather(-1, answers[:, None])[:, 0]


@torch.no_grad()
def stock_grid(bridge: Any, pairs: Pairs) -> np.ndarray:
    """Patches the residual stream at each layer and position, with TransformerLens's own function.

    Returns the answer's mean log-probability over the pairs, as `[layers, positions]`.
    """
    clean, corrupted, _, answers = _tensors(pairs, bridge)
    _, cache = bridge.run_with_cache(clean)
    with contextlib.redirect_stderr(io.StringIO()):  # Its progress bar cannot be switched off.
        grid = patching.get_act_patch_resid_pre(
            bridge, corrupted, cache, lambda logits: _scores(logits, answers).mean()
        )
    return grid.cpu().numpy()


@torch.no_grad()
def tuned_grid(bridge: Any, pairs: Pairs) -> np.ndarray:
    """Patches the residual stream at each layer and position, as fast as the library allows.

    Patches go along the batch, and the layers below a patch are skipped. Returns the answer's
    mean log-probability over the pairs, as `[layers, positions]`.
    """
    clean, corrupted, _, answers = _tensors(pairs, bridge)
    _, clean_cache = bridge.run_with_cache(clean)
    _, corrupted_cache = bridge.run_with_cache(corrupted)
    count, time = clean.shape
    patches = torch.arange(count * time, device=clean.device)
    scores = []
    for layer in range(len(bridge.blocks)):
        for rows in patches.split(_ROWS_PER_CALL[clean.device.type]):
            pair, position = rows // time, rows % time
            x = corrupted_cache["resid_pre", layer][pair]
            x[rows - rows[0], position] = clean_cache["resid_pre", layer][pair, position]
            for block in list(bridge.blocks)[layer:]:
                output = block(x)
                x = output[0] if isinstance(output, tuple) else output
            scores.append(_scores(bridge.unembed(bridge.ln_final(x[:, -1:])), answers[pair]))
    return torch.cat(scores).view(-1, count, time).mean(1).cpu().numpy()
