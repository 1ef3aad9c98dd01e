"""The cases that time patching and forward passes. Each gives its timings, and their ratios."""

from __future__ import annotations

import dataclasses
import subprocess
import sys
from functools import partial
from typing import Any

import jax
import numpy as np

from atrpp_jax.interventions import cone
from atrpp_jax.models import costs
from experiments.benchmarks import peers, workloads
from experiments.benchmarks.timing import Figures, Setting, Work, on_gpu, race, speed_up
from experiments.benchmarks.workloads import BATCH, TRANSFORMER

_GRID_TOLERANCE = 1e-4
_COLD_PAIRS = 256
_LENGTHS = (512, 1024, 2048, 4096, 8192)
_LINEAR_MIXERS = (
    "window",
    "mamba",
    "mamba2",
    "based",
    "deltanet",
    "lstm",
    "table",
    "gated_deltanet",
    "gla",
    "kda",
    "deltaproduct",
    "rwkv7",
    "mamba3",
    "gated_deltanet2",
    "mamba3_mimo",
)


def patch_cold(setting: Setting) -> Figures:
    """Once, from nothing compiled."""
    task, model, params = workloads.build(TRANSFORMER)
    pairs = workloads.even_pairs(task, _COLD_PAIRS)
    jax.clear_caches()
    works = {"ours": Work(lambda: cone.patch_layers(model, params, pairs), warm_up=False)}
    with setting.optional("transformer_lens"):
        lens = peers.load("lens_grids")
        bridge = lens.bridge_with(model, params, peers.device())
        # In batches, which it runs faster than all the pairs at once.
        batches = [
            type(pairs)(*(x[at : at + BATCH] for x in pairs)) for at in range(0, _COLD_PAIRS, BATCH)
        ]
        works["transformer_lens"] = Work(
            lambda: [lens.stock_grid(bridge, batch) for batch in batches],
            warm_up=False,
            is_peer=True,
        )
    times = race(works, 1, setting)
    return {"times": times, "ratios": {"patch_cold": speed_up(times, "ours", "transformer_lens")}}


def patch_warm(setting: Setting) -> Figures:
    """The grid of a Transformer, once it is compiled, beside TransformerLens.

    On a GPU the peer's first call is timed apart too, because it loads CUDA's kernels.
    """
    task, model, params = workloads.build(TRANSFORMER)
    pairs, grids = workloads.even_pairs(task, BATCH), {}
    time = pairs.clean.shape[1]
    one_run = costs.flops_per_token(model, time, training=False) * time * BATCH

    def keeping(name: str, grid: Any) -> Any:
        return lambda: grids.update({name: grid()})

    jax.clear_caches()
    ours = keeping("ours", lambda: cone.patch_layers(model, params, pairs).patched.mean(0))
    works = {"ours": Work(ours, workloads.cone_flops(model, pairs))}
    with setting.optional("transformer_lens"):
        lens = peers.load("lens_grids")
        bridge, layers = lens.bridge_with(model, params, peers.device()), model.config.layers
        for name, grid, runs in (
            ("transformer_lens", lens.stock_grid, layers),
            ("tuned", lens.tuned_grid, (layers + 1) / 2),
        ):
            run = keeping(name, partial(grid, bridge, pairs))
            works[name] = Work(run, one_run * time * runs, warm_up=on_gpu(), is_peer=True)
    times = race(works, setting.repeats, setting)
    ratios = {
        "patch_warm": speed_up(times, "ours", "transformer_lens"),
        "patch_tuned_peer": speed_up(times, "ours", "tuned"),
    }
    return {"times": times, "ratios": ratios, "largest_difference": _largest_difference(grids)}


def scaling(setting: Setting) -> Figures:
    """The power of the length that a forward pass's time grows with."""
    exponents, all_times = {}, {}
    for name in _LINEAR_MIXERS:
        _, model, params = workloads.build(
            dataclasses.replace(TRANSFORMER, name=name, layers=1, mlp_ratio=0.0)
        )
        forward = partial(jax.jit(model.apply), jax.device_put({"params": params}))

        def run(length: int, forward: Any = forward) -> None:
            for _ in range(5):
                forward(np.zeros((1, length), np.int32)).block_until_ready()

        all_times[name] = times = race(
            {f"{name} {n}": Work(partial(run, n)) for n in _LENGTHS}, setting.repeats, setting
        )
        seconds = [timing["median_seconds"] for timing in times.values()]
        exponents[name] = float(np.polyfit(np.log(_LENGTHS), np.log(seconds), 1)[0])
    return {"times": all_times, "exponents": exponents}


def signature_memory(setting: Setting) -> Figures:
    """A whole process that patches 16 layers and 1,000 tokens, under the default budget."""

    def run(pairs: int) -> None:
        script = f"from {workloads.__name__} import long_measurement as m; m({pairs})"
        subprocess.run([sys.executable, "-c", script], check=True)

    works = {f"{n} pairs": Work(partial(run, n), warm_up=False) for n in (16, 64)}
    return {"times": race(works, 1, setting)}


def _largest_difference(grids: dict[str, np.ndarray]) -> float:
    difference = float(np.max([abs(grid - grids["ours"]) for grid in grids.values()]))
    if not difference <= _GRID_TOLERANCE:
        raise RuntimeError(f"the grids differ by {difference:.2g}, so their times mean nothing")
    return difference
