"""What `atrpp doctor --config` checks: a user's own mixers and tasks, on a few examples."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from atrpp_jax.devices import COMPILE_QUICKLY
from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.sites import sites_in
from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.models.contract import perturbed
from atrpp_jax.models.order import order_warnings
from atrpp_jax.models.parameters import path_text
from atrpp_jax.models.registry import MIXERS, is_own, is_shipped
from atrpp_jax.models.state import hides_its_state
from atrpp_jax.running import preflight
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.tasks.examples import Example
from atrpp_jax.training.config import TrainConfig
from atrpp_jax.training.loss import batch_sums
from experiments.config_files import find_config, load_config
from experiments.flag_values import with_flags
from experiments.machine_checks import Check

_ROWS = 4
_SMALL = {"task": {"name": "recall"}, "model": {"layers": 2, "width": 32}}


def config_to_check(flags: argparse.Namespace) -> dict[str, Any]:
    """A file with no `get_config` has each of its mixers tried on a short task."""
    loaded = load_config(find_config(flags.config), default=_SMALL)
    config = with_flags(loaded, flags.overrides)
    if loaded is not _SMALL:
        return config
    own = [{"model.name": name} for name in MIXERS if not is_shipped(name)]
    if not own:
        raise bad_value("config", flags.config, "define get_config() in it, or register a mixer")
    return config if "model.name" in flags.overrides else {**config, "sweep": own}


def of_the_config(trials: Sequence[Trial]) -> dict[str, Check]:
    """By name. Of a sweep, it takes the first trial with each task and model of the user's."""
    checks: dict[str, Check] = {}
    for trial in trials:
        if trial.task.source:
            checks.setdefault(f"task {trial.task.name}", partial(check_task, trial))
    for trial in trials:
        if trial.model.source:
            for check in (check_contract, check_gradients, check_sites):
                name = f"{trial.model.name}: {check.__name__.removeprefix('check_')}"
                checks.setdefault(name, partial(check, trial))
    return checks or {"config": partial(check_all, trials)}


def check_all(trials: Sequence[Trial]) -> tuple[bool, str]:
    """For a config that has no code of its own."""
    preflight.check_trials(trials)
    return True, f"{len(trials)} trial(s), of shipped tasks and mixers"


def check_task(trial: Trial) -> tuple[bool, str]:
    """Its examples, its floor and its pairs must be what a run needs."""
    preflight.check_own_task(trial)
    task = trial.assembly.task
    return True, (
        f"rows of up to {task.sequence_length('train')} tokens; floor {task.floor('test'):.3f}; "
        f"splits {', '.join(task.splits)}; corruptions {', '.join(task.corruptions) or 'none'}"
    )


def check_contract(trial: Trial) -> tuple[bool, str]:
    """It must be causal, treat rows alone, take every length of the task, and keep its carry."""
    preflight.check_model(trial)
    task, model, _ = trial.assembly
    state = costs.state_size(model, task.sequence_length("train"))
    return True, "; ".join(
        [
            "causal",
            "reads whole rows" if hides_its_state(model.mixers) else "equal when fed in pieces",
            f"{costs.parameter_count(model):,} parameters",
            "define state_floats to count its state"
            if state is None
            else f"state of {state:,} over all layers",
            *order_warnings(model),
        ]
    )


def check_gradients(trial: Trial) -> tuple[bool, str]:
    """They must be finite at the first weights. Parameters that get none near those are named."""
    task, model, _ = trial.assembly
    batch = task.examples("train", 0, _ROWS)._replace(hidden=None)
    first = _first_weights(model)
    loss, gradients = _loss_and_gradients(model, trial.train, first, batch)
    if broken := _of_own_mixers(model, gradients, lambda array: not np.isfinite(array).all()):
        remedy = "look for a root, a logarithm or a division at 0, also inside a `where`"
        return False, f"NaN or infinity in the gradient of {', '.join(broken)}; {remedy}"
    nearby = perturbed(first, np.random.RandomState(0))
    _, gradients = _loss_and_gradients(model, trial.train, nearby, batch)
    idle = _of_own_mixers(model, gradients, lambda array: not array.any())
    reach = f"no gradient reaches {', '.join(idle)}" if idle else "every parameter gets a gradient"
    return bool(np.isfinite(loss)), f"first loss {loss:.2f}; {reach}"


def check_sites(trial: Trial) -> tuple[bool, str]:
    """Each of its `Site`s must be one that can be patched."""
    sites = {
        name: site
        for block in trial.assembly.model.detached_blocks
        if is_own(block.mixer)
        for name, site in sites_in(block).items()
        if site.path.startswith("mixer/")
    }
    if problems := [f"{name}: {site.problem}" for name, site in sites.items() if site.problem]:
        return False, "; ".join(problems)
    return True, ", ".join(sites) or "none; a Site on what it stores lets `binding` look inside"


@partial(jax.jit, static_argnums=0, compiler_options=COMPILE_QUICKLY)
def _first_weights(model: Backbone) -> Params:
    return nn.meta.unbox(model.init(jax.random.key(0), np.zeros((1, 2), np.int32))["params"])


@partial(jax.jit, static_argnums=(0, 1), compiler_options=COMPILE_QUICKLY)
def _loss_and_gradients(model: Backbone, train: TrainConfig, params: Params, batch: Example) -> Any:
    def loss(params: Params) -> Any:
        sums = batch_sums(model, train, params, batch, jax.random.split(jax.random.key(0), _ROWS))
        return sums.cross_entropy / batch.supervised.sum() + sums.auxiliary / _ROWS

    return jax.value_and_grad(loss)(params)


def _of_own_mixers(model: Backbone, gradients: Params, is_wanted: Any) -> list[str]:
    """The paths, within a user's mixer, of the gradients that are wanted."""
    found: dict[str, None] = {}
    for layer, block in enumerate(model.detached_blocks):
        in_mixer = model.block_params(gradients, layer).get("mixer") if is_own(block.mixer) else {}
        for path, array in jax.tree.leaves_with_path(in_mixer):
            if is_wanted(np.asarray(array)):
                found[path_text(path)] = None
    return list(found)
