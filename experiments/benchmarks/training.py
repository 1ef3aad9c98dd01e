"""The cases that time training steps."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from atrpp_jax.models import costs
from experiments.benchmarks import peers, workloads
from experiments.benchmarks.timing import Figures, Setting, Work, on_gpu, race, speed_up
from experiments.benchmarks.workloads import Workload

PACK = 32
_CHUNK_SIZES = (33, 20, 50, 99)  # Each covers 99 tokens with little or no padding.


class Form(NamedTuple):
    """One way in which a peer trains a model like ours."""

    module: str  # In `benchmarks/`.
    options: Mapping[str, Any] = {}  # Of that module's `blocks`.
    graphed: bool = False  # Whether the whole step is a CUDA graph.


class Steps(NamedTuple):
    """The steps in one timed call, by device.

    Each of our calls takes the state from the host and back, which a real run does once in 100
    steps. A peer's steps are all alike, so on a GPU it takes fewer where they are slow.
    """

    cpu: int
    gpu: int
    gpu_peer: int


_PYTORCH = Form("torch_transformer")


def train_transformer(setting: Setting) -> Figures:
    """Beside PyTorch: eager, and then under `torch.compile` on a CPU or as a graph on a GPU."""
    faster, form = "compiled", _PYTORCH._replace(options={"compiled": True})
    if on_gpu():
        faster, form = "graphed", _PYTORCH._replace(graphed=True)
    forms = {"pytorch": _PYTORCH, faster: form}
    figures = _train(setting, Workload(workloads.TRANSFORMER), forms, Steps(20, 100, 100))
    return _with_ratios(
        figures, {"train_transformer": "pytorch", f"train_transformer_{faster}": faster}
    )


def train_pack(setting: Setting) -> Figures:
    """32 Transformers in one pack, beside as many in turn: CUDA graphs, or on a CPU eager."""
    workload = Workload(workloads.TRANSFORMER, trials=PACK)
    forms = {"in turn": _PYTORCH._replace(graphed=on_gpu())}
    return _with_ratios(
        _train(setting, workload, forms, Steps(2, 100, 10)), {"train_pack": "in turn"}
    )


def train_mamba(setting: Setting) -> Figures:
    """Beside mambapy."""
    forms = {"mambapy": Form("mambapy_layers")}
    figures = _train(setting, Workload(workloads.MAMBA), forms, Steps(4, 100, 10))
    return _with_ratios(figures, {"train_mamba": "mambapy"})


def train_mamba2(setting: Setting) -> Figures:
    """Steps and their memory, beside each form of the `transformers` library's layer."""
    return _beside_transformers(setting, "MAMBA2")


def train_gated_deltanet(setting: Setting) -> Figures:
    """Steps and their memory, beside each form of the `transformers` library's layer."""
    return _beside_transformers(setting, "GATED_DELTANET")


def long_transformer(setting: Setting) -> Figures:
    """Steps on 1,024 tokens in bfloat16, beside PyTorch."""
    return _long(setting, "transformer", "pytorch", _PYTORCH)


def long_gated_deltanet(setting: Setting) -> Figures:
    """Steps on 1,024 tokens in bfloat16, beside flash-linear-attention."""
    return _long(setting, "gated_deltanet", "fla", Form("fla_layers"))


def long_gla(setting: Setting) -> Figures:
    """Steps on 1,024 tokens in bfloat16, beside flash-linear-attention."""
    return _long(setting, "gla", "fla", Form("fla_layers"))


def long_kda(setting: Setting) -> Figures:
    """Steps on 1,024 tokens in bfloat16, beside flash-linear-attention."""
    return _long(setting, "kda", "fla", Form("fla_layers"))


def _long(setting: Setting, mixer: str, peer: str, form: Form) -> Figures:
    """An eager peer may only be waiting for Python, so on a GPU it also runs as a graph."""
    forms, against = {peer: form}, {f"long_{mixer}": peer}
    if on_gpu():
        forms["graphed"], against[f"long_{mixer}_graphed"] = form._replace(graphed=True), "graphed"
    figures = _train(setting, workloads.long_workload(mixer), forms, Steps(1, 50, 15))
    return _with_ratios(figures, against)


def _beside_transformers(setting: Setting, model_name: str) -> Figures:
    """The ratio is against the fastest of the peer's forms."""
    workload = Workload(getattr(workloads, model_name))
    options: dict[str, Any] = {f"chunks of {size}": {"chunk_size": size} for size in _CHUNK_SIZES}
    options["compiled"] = {"chunk_size": _CHUNK_SIZES[0], "compiled": True}
    forms = {name: Form("transformers_layers", options[name]) for name in options}
    figures = _train(setting, workload, forms, Steps(4, 100, 10))
    speeds = figures["tokens_per_second"]
    fastest = max(speeds.keys() & forms, key=speeds.__getitem__, default="")
    figures = _with_ratios(figures, {f"train_{workload.model.name}": fastest})
    return figures if on_gpu() else figures | _memory(setting, model_name, bool(fastest))


def _train(
    setting: Setting, workload: Workload, forms: Mapping[str, Form], steps: Steps
) -> Figures:
    our_steps, peer_steps = (steps.gpu, steps.gpu_peer) if on_gpu() else (steps.cpu, steps.cpu)
    ours, sizes = workloads.Training(workload, our_steps), workloads.sizes(workload)
    tokens = sizes["time"] * sizes["batch"] * workload.trials  # In one step.
    works = {
        "ours": Work(ours.run, ours.flops() if setting.peak else None, steps=our_steps),
        "sampling": Work(ours.sample, steps=our_steps),
    }
    flops = costs.flops_per_token(ours.program.model, sizes["time"]) * tokens * peer_steps
    for name, form in forms.items():
        with setting.optional(name):
            run = partial(_peer_training(form, sizes, workload.trials), peer_steps)
            works[name] = Work(run, flops, steps=peer_steps, is_peer=True)
    times = race(works, max(setting.repeats, 3), setting)
    seconds = {name: timing["step_seconds"] for name, timing in times.items()}
    sampling = seconds.pop("sampling")
    return {
        "times": times,
        "tokens_per_second": {name: tokens / seconds[name] for name in seconds},
        "sampling_share": sampling / seconds["ours"],
    }


def _peer_training(form: Form, our_sizes: dict[str, Any], trials: int) -> partial[None]:
    """A function that takes that many models of the peer's through a number of steps."""
    layers, training = peers.load(form.module), peers.load("torch_training")
    sizes = training.Sizes(**our_sizes)
    models = [
        training.training_step(
            layers.blocks(sizes, **form.options), sizes, peers.device(), form.graphed
        )
        for _ in range(trials)
    ]
    return partial(training.train, models)


def _with_ratios(figures: Figures, against: Mapping[str, str]) -> Figures:
    """`against` has the name of each ratio, and of the form that it compares us with."""
    times = figures["times"]
    return figures | {"ratios": {key: speed_up(times, "ours", against[key]) for key in against}}


def _memory(setting: Setting, model_name: str, with_peer: bool) -> Figures:
    """The peak of a whole process that takes a few steps, with only its own side's libraries."""

    def process(script: str, is_peer: bool) -> Work:
        run = partial(subprocess.check_call, [sys.executable, "-c", script], cwd=peers.CLONE)
        return Work(run, warm_up=False, is_peer=is_peer)

    ours = (
        f"import {workloads.__name__} as w; w.devices.use_cpu_cores([w.BATCH]); "
        f"w.Training(w.Workload(w.{model_name}), 4).run()"
    )
    works = {"ours": process(ours, False)}
    if with_peer:
        sizes = workloads.sizes(Workload(getattr(workloads, model_name)))
        theirs = (
            "import benchmarks; benchmarks.hide_fla(); from benchmarks.torch_training import *; "
            f"from benchmarks.transformers_layers import blocks; sizes = Sizes(**{sizes!r}); "
            f"train([training_step(blocks(sizes, {_CHUNK_SIZES[0]}), sizes, 'cpu')], 4)"
        )
        works["eager"] = process(theirs, True)
    times = race(works, 1, setting)
    return {"process_mb": {name: row["peak_memory_mb"] for name, row in times.items()}}
