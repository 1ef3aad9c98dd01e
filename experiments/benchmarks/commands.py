"""The cases that time whole commands, as a user waits for them."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from functools import partial

import jax

from experiments.benchmarks import edited_config
from experiments.benchmarks.timing import Figures, Setting, Work, race, speed_up

_SWEPT = 16


def sweep(setting: Setting) -> Figures:
    """Each side starts with an empty compilation cache. The separate runs then share theirs."""
    with tempfile.TemporaryDirectory() as scratch:

        def run(side: str, seed_flags: list[str]) -> None:
            for flag in seed_flags:
                _run_command(f"{scratch}/{side}", "--config=smoke", flag)

        sides = {
            "packed": [_seeds(_SWEPT)],
            "separate": [f"--config.seeds={seed}" for seed in range(_SWEPT)],
        }
        works = {side: Work(partial(run, side, sides[side]), warm_up=False) for side in sides}
        times = race(works, 1, setting)
    return {"times": times, "ratios": {"sweep": speed_up(times, "packed", "separate")}}


def quickstart(setting: Setting) -> Figures:
    """The whole command with an empty cache, beside the same in the baseline's folder."""
    folders = {"ours": None, **({"baseline": setting.baseline} if setting.baseline else {})}
    with tempfile.TemporaryDirectory() as scratch:
        works = {
            side: Work(
                partial(_run_command, f"{scratch}/{side}", "--config=quickstart", folder=folder),
                warm_up=False,
            )
            for side, folder in folders.items()
        }
        times = race(works, 1, setting)
    return {"times": times, "ratios": {"quickstart": speed_up(times, "ours", "baseline")}}


def load_ladder(setting: Setting) -> Figures:
    """One seed of a Transformer climbs it, from an empty cache to the report."""
    with tempfile.TemporaryDirectory() as scratch:
        run = partial(_run_command, scratch, "--config=load_ladder:transformer")
        return {"times": race({"ours": Work(run, warm_up=False)}, 1, setting)}


def edited_mixer(setting: Setting) -> Figures:
    """One seed of a user's mixer, up to its certificate. The first run starts with an empty cache.

    The later ones find the task's programs and the reference circuits there. Their models differ,
    as after an edit, and so are compiled anew.
    """
    file = f"--config={edited_config.__file__}"
    runs = {
        "first run": [f"{file}:attention"],
        "attention": [f"{file}:attention", "--config.model.rope_base=500"],
        "mamba2": [f"{file}:mamba2"],
    }
    with tempfile.TemporaryDirectory() as scratch:
        works = {
            name: Work(partial(_run_command, scratch, *flags), warm_up=False)
            for name, flags in runs.items()
        }
        return {"times": race(works, 1, setting)}


def tenfold(setting: Setting) -> Figures:
    """`smoke` at ten times the pairs, the trials and the length. Each runs once before it is timed.

    So the times leave out compilation, which would hide any growth.
    """
    long_documents = ["--config.task.max_nodes=89", "--config.task.num_keys=96"]
    sizes = {
        "128 pairs": ["--config.signature.pairs=128"],
        "1,280 pairs": ["--config.signature.pairs=1280"],
        "6 trials": [_seeds(6)],
        "60 trials": [_seeds(60)],
        "27 tokens": [],
        "270 tokens": long_documents,
    }
    with tempfile.TemporaryDirectory() as scratch:
        works = {
            name: Work(partial(_run_command, scratch, "--config=smoke", *flags))
            for name, flags in sizes.items()
        }
        return {"times": race(works, 1, setting)}


def start_up(setting: Setting) -> Figures:
    """How long `--help` and a config's error take."""

    def run(flag: str) -> None:
        subprocess.run(
            [sys.executable, "-m", "experiments.run", "--config=atrpp", flag], capture_output=True
        )

    flags = {"help": "--help", "config error": "--config.model.name=none"}
    works = {name: Work(partial(run, flag)) for name, flag in flags.items()}
    return {"times": race(works, setting.repeats, setting)}


def _seeds(count: int) -> str:
    return f"--config.seeds={','.join(map(str, range(count)))}"


def _run_command(scratch: str, *flags: str, folder: str | None = None) -> None:
    """With its cache and a new workdir in `scratch`. Python finds the code in `folder` first."""
    os.makedirs(scratch, exist_ok=True)
    environment = {**os.environ, "XDG_CACHE_HOME": scratch}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    workdir = tempfile.mkdtemp(dir=scratch)
    command = [sys.executable, "-m", "experiments.run", *flags, f"--workdir={workdir}"]
    if folder is None:  # An earlier version may lack the flag.
        command.append(f"--platform={jax.default_backend()}")
    ended = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    if ended.returncode:
        raise RuntimeError(f"{flags[0]} exited with {ended.returncode}: {ended.stderr[-500:]}")
