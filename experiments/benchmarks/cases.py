"""The cases that time one part of the work. Each gives its timings, and the ratios that follow."""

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
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.training.program import hyperparameters_of
from atrpp_jax.training.sampling import Sampler, order_of
from atrpp_jax.training.step import initial_state, train_step
from experiments.benchmarks import workloads
from experiments.benchmarks.timing import Figures, Setting, Work, race, speed_up
from experiments.benchmarks.workloads import BATCH, GATED_DELTANET, MAMBA, MAMBA2, TRANSFORMER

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
    if setting.peers:
        bridge = setting.peers.bridge_with(model, params)
        # In batches, which it runs faster than all the pairs at once.
        batches = [
            type(pairs)(*(x[at : at + BATCH] for x in pairs)) for at in range(0, _COLD_PAIRS, BATCH)
        ]
        works["transformer_lens"] = Work(
            lambda: [setting.peers.stock_grid(bridge, batch) for batch in batches], warm_up=False
        )
    times = race(works, 1)
    return {"times": times, "ratios": {"patch_cold": speed_up(times, "ours", "transformer_lens")}}


def patch_warm(setting: Setting) -> Figures:
    """The grid of a Transformer, once it is compiled, beside TransformerLens."""
    task, model, params = workloads.build(TRANSFORMER)
    pairs, grids = workloads.even_pairs(task, BATCH), {}
    time = pairs.clean.shape[1]
    one_run = costs.flops_per_token(model, time, training=False) * time * BATCH

    def keeping(name: str, grid: Any) -> Any:
        return lambda: grids.update({name: grid()})

    jax.clear_caches()
    ours = keeping("ours", lambda: cone.patch_layers(model, params, pairs).patched.mean(0))
    works = {"ours": Work(ours, workloads.cone_flops(model, pairs))}
    if peers := setting.peers:
        bridge, layers = peers.bridge_with(model, params), model.config.layers
        for name, grid, runs in (
            ("transformer_lens", peers.stock_grid, layers),
            ("tuned", peers.tuned_grid, (layers + 1) / 2),
        ):
            works[name] = Work(
                keeping(name, partial(grid, bridge, pairs)), one_run * time * runs, warm_up=False
            )
    times = race(works, setting.repeats, setting.peak)
    ratios = {
        "patch_warm": speed_up(times, "ours", "transformer_lens"),
        "patch_tuned_peer": speed_up(times, "ours", "tuned"),
    }
    return {"times": times, "ratios": ratios, "largest_difference": _largest_difference(grids)}


def train_transformer(setting: Setting) -> Figures:
    """Training steps, beside PyTorch: eager, and under `torch.compile`."""
    figures = _train(setting, TRANSFORMER, steps=20)
    figures["ratios"] = {
        "train_transformer": speed_up(figures["times"], "ours", "pytorch"),
        "train_transformer_compiled": speed_up(figures["times"], "ours", "compiled"),
    }
    return figures


def train_mamba(setting: Setting) -> Figures:
    """Training steps, beside mambapy."""
    return _train(setting, MAMBA, steps=4)


def train_mamba2(setting: Setting) -> Figures:
    """Training steps and their memory, beside each form of the `transformers` library's layer."""
    return _train(setting, MAMBA2, steps=4) | _training_memory(setting, "MAMBA2")


def train_gated_deltanet(setting: Setting) -> Figures:
    """Training steps and their memory, beside each form of the `transformers` library's layer."""
    return _train(setting, GATED_DELTANET, steps=4) | _training_memory(setting, "GATED_DELTANET")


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
            {f"{name} {n}": Work(partial(run, n)) for n in _LENGTHS}, setting.repeats
        )
        seconds = [timing["median_seconds"] for timing in times.values()]
        exponents[name] = float(np.polyfit(np.log(_LENGTHS), np.log(seconds), 1)[0])
    return {"times": all_times, "exponents": exponents}


def signature_memory(setting: Setting) -> Figures:
    """A whole process that patches 16 layers and 1,000 tokens, under the default budget."""

    def run(pairs: int) -> None:
        script = f"from {workloads.__name__} import long_measurement as m; m({pairs})"
        subprocess.run([sys.executable, "-c", script], check=True)

    return {
        "times": race({f"{n} pairs": Work(partial(run, n), warm_up=False) for n in (16, 64)}, 1)
    }


def _train(setting: Setting, config: ModelConfig, steps: int) -> Figures:
    """The ratio is against the fastest of the peer's forms."""
    program, train, run = workloads.training(config, steps)
    task, length = program.task, program.task.sequence_length("train")
    sampler = Sampler(task, tuple(range(BATCH)))
    orders = [order_of(task, train, {}, step, 0) for step in range(steps)]
    flops = costs.flops_per_token(program.model, length) * length * BATCH * steps
    # Ours does less: its last block gives an output at the answer alone.
    state = initial_state.eval_shape(program, 0)
    settings = hyperparameters_of(train, 0)
    step = jax.make_jaxpr(partial(train_step, program))(settings, state, sampler.shapes())
    works = {
        "ours": Work(run, costs.count_flops(step.jaxpr) * steps),
        "sampling": Work(lambda: sampler.draw(orders)),
    }
    forms = {}
    if peers := setting.peers:
        forms = peers.trainers(config, peers.Sizes(**workloads.sizes(config)), steps)
    works |= {name: Work(form, flops) for name, form in forms.items()}
    times = race(works, max(setting.repeats, 3), setting.peak)
    seconds = {name: timing["median_seconds"] for name, timing in times.items()}
    fastest = min(forms, key=seconds.__getitem__, default="")
    return {
        "times": times,
        "ratios": {f"train_{config.name}": speed_up(times, "ours", fastest)},
        "tokens_per_second": {
            name: length * BATCH * steps / seconds[name] for name in seconds.keys() - {"sampling"}
        },
        "sampling_share": seconds["sampling"] / seconds["ours"],
    }


def _training_memory(setting: Setting, workload: str) -> Figures:
    """The peak of a whole process that takes a few steps, with only its own side's libraries."""
    scripts = {
        "ours": f"import {workloads.__name__} as w; w.devices.use_cpu_cores([{BATCH}]); "
        f"w.training(w.{workload}, 4).run()"
    }
    if peers := setting.peers:
        sizes = peers.Sizes(**workloads.sizes(getattr(workloads, workload)))
        scripts["eager"] = (
            f"from {peers.trainer.__module__} import *; sizes = {sizes!r}; "
            f"trainer(recurrent_blocks(sizes, {peers.CHUNK_SIZES[0]}), sizes, 4)()"
        )

    def run(script: str) -> None:
        subprocess.check_call([sys.executable, "-c", script], cwd=workloads.CLONE)

    works = {name: Work(partial(run, script), warm_up=False) for name, script in scripts.items()}
    return {"process_mb": {name: row["peak_memory_mb"] for name, row in race(works, 1).items()}}


def _largest_difference(grids: dict[str, np.ndarray]) -> float:
    difference = max(float(abs(grid - grids["ours"]).max()) for grid in grids.values())
    if not difference <= _GRID_TOLERANCE:
        raise RuntimeError(f"the grids differ by {difference:.2g}, so their times mean nothing")
    return difference
