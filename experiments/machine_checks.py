"""What `atrpp doctor` checks. Each check returns whether it passed, and what it found.

The reference for a mixer is a plain call of its model on the CPU. A patch of the first block's
input is the same as a swap of tokens, so that call also says what each patcher must give.
"""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath

from atrpp_jax import devices, storage
from atrpp_jax.interventions import cone, general
from atrpp_jax.interventions.certificate.measuring import measure_certificate
from atrpp_jax.interventions.certificate.reading import Certificate
from atrpp_jax.interventions.pairs import Pairs
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.models.registry import SHIPPED
from atrpp_jax.running import hosts
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.tasks.examples import Example, select
from atrpp_jax.training.checkpoints import Checkpoints
from atrpp_jax.training.engine import Engine, Layout, Stretch
from atrpp_jax.training.program import Program, hyperparameters_of
from atrpp_jax.training.step import TrainState, initial_state

Check = Callable[[], tuple[bool, str]]

# The largest error that passes. A float32 product that is done in TF32 errs by about 1e-3.
TOLERANCE = {"float32": 1e-4, "bfloat16": 5e-2}

# What each circuit is built to do on one hop: its binding, its store and its program.
CIRCUITS = {
    "pointer_jumping": ("residual", "cache", "key0 key1 answer"),
    "streaming_table": ("in_mixer", "state", "key0 key1 answer"),
    "position_lookup": ("none", "cache", "key0 place0 key1 place1 answer"),
}

_TASK = {"max_nodes": 6, "num_keys": 8, "hops": (1,), "queries": 1}
_MODEL = {"layers": 1, "width": 16, "heads": 2, "state_size": 4, "chunk_size": 8, "mlp_ratio": 0}
_ROWS = 4


def of_the_machine(workdir: epath.Path, platform: str | None) -> dict[str, Check]:
    """By name. In a job of several hosts, all must run them in this order."""
    return {"devices": partial(check_devices, platform), "storage": partial(check_storage, workdir)}


def of_the_models() -> dict[str, Check]:
    """By name. They may run at once."""
    checks: dict[str, Check] = {name: partial(check_circuit, name) for name in CIRCUITS}
    # The table is the memory of a circuit, and is not trained.
    checks |= {name: partial(check_mixer, name) for name in SHIPPED if name != "table"}
    checks["transformer, bfloat16"] = partial(check_mixer, "transformer", "bfloat16")
    return checks


def check_devices(platform: str | None) -> tuple[bool, str]:
    """All devices of all hosts add up one number each."""
    ones = np.ones(jax.local_device_count(), np.float32)
    if jax.process_count() > 1:
        hosts.meet("doctor")
    total = jax.pmap(lambda x: jax.lax.psum(x, devices.AXIS), devices.AXIS)(ones)
    counted = int(np.asarray(total.addressable_shards[0].data).item())
    devices.require(platform)
    return counted == jax.device_count(), f"{devices.in_use()}; {counted} answered in all"


def check_storage(workdir: epath.Path) -> tuple[bool, str]:
    """Writes, lists, reads and removes a file and a checkpoint, in a folder of its own."""
    storage.check_credentials(workdir)
    is_new = not storage.exists(workdir)
    folder, data = workdir / f".doctor-{uuid.uuid4().hex}", os.urandom(1024)
    state = _first_state(_trial("convolution"))
    try:
        storage.write_bytes(folder / "file", data)
        is_kept = [storage.read_bytes(path) for path in storage.list_folder(folder)] == [data]
        Checkpoints(folder).save(state, metrics_checksum=0)
        restored = Checkpoints(folder).state(0, like=state).state
        is_kept &= jax.tree.all(jax.tree.map(np.array_equal, restored, state))
    finally:
        storage.remove_folder(folder)
    passed = is_kept and not storage.exists(folder)
    if is_new and not storage.is_remote(workdir) and jax.process_count() == 1:
        with contextlib.suppress(OSError):
            os.rmdir(workdir)
    return passed, f"a file and a checkpoint {'came' if passed else 'did not come'} back whole"


def check_mixer(name: str, precision: str = "float32") -> tuple[bool, str]:
    """The error of a training step, and in float32 that of each patcher, against the CPU."""
    trial, batch = _trial(name, precision), _batch()
    task, model, _ = trial.assembly
    state = _first_state(trial)

    engine = Engine(Program.of(task, model, trial.train), Layout(), stored=lambda *_: batch)
    (after,), _ = engine.advance([Stretch(state, hyperparameters_of(trial.train, 0), 1)])
    expected = _on_the_cpu(_log_probabilities, model, state.params, batch)
    errors = {"loss": abs(after.totals.loss / -expected.mean() - 1)}
    if not after.finite:
        errors["gradient"] = np.inf
    elif _has_accelerator():  # A CPU's gradient would be held against itself.
        norm = _on_the_cpu(_gradient_norm, model, state.params, batch)
        errors["gradient"] = abs(after.totals.gradient_norm / norm - 1)

    if precision == "float32":
        clean, corrupted = batch.tokens[:1], batch.tokens[1:2]
        pairs = Pairs(clean, corrupted, batch.positions[:1, 0], batch.targets[:1, 0])
        time = np.arange(clean.shape[1])
        masks = np.stack([time % 2 == 0, time % 3 == 0, time > time.mean(), time < 3])[None]
        swapped = select(batch, [0] * _ROWS)._replace(tokens=np.where(masks[0], clean, corrupted))
        expected = _on_the_cpu(_log_probabilities, model, state.params, swapped)
        for path, patcher in (("fast patcher", cone), ("general patcher", general)):
            result = patcher.patch_layers(model, state.params, pairs, "block_input", masks)
            errors[path] = np.abs(result.patched[0, 0] - expected).max()
    passed = all(error <= TOLERANCE[precision] for error in errors.values())  # NaN fails.
    return passed, "errors: " + ", ".join(f"{part} {error:.0e}" for part, error in errors.items())


def check_circuit(name: str) -> tuple[bool, str]:
    """Its certificate must be that of the algorithm that it was built to run."""
    (trial,) = resolve({"task": _TASK, "model": {"name": name}, "signature": {"pairs": 128}})
    task, model, params = trial.assembly
    assert params is not None
    answers = Certificate(measure_certificate(task, model, params, trial.signature)).answers
    return tuple(answers.values()) == (*CIRCUITS[name], "query"), ", ".join(answers.values())


@cache
def _trial(name: str, precision: str = "float32") -> Trial:
    train = {"batch_size": _ROWS, "precision": precision, "steps_per_dispatch": 1}
    train |= {"optimizer": "adamw"}
    (trial,) = resolve({"task": _TASK, "model": {"name": name, **_MODEL}, "train": train})
    return trial


@cache
def _batch() -> Example:
    examples = _trial("transformer").assembly.task.examples("test", 0, _ROWS)
    return examples._replace(hidden=None)


def _first_state(trial: Trial) -> TrainState:
    """Every weight is random, so that no path hides behind a zero. Nothing is compiled."""
    task, model, _ = trial.assembly
    shapes = initial_state.eval_shape(Program.of(task, model, trial.train), 0)
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    random = np.random.default_rng(0)

    def draw(weights: np.ndarray) -> np.ndarray:
        return random.normal(0, 0.3, weights.shape).astype(np.float32)

    params = jax.tree.map(draw, state.params)
    return state._replace(params=params, finite=np.True_, valid_data=np.True_)


def _has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def _on_the_cpu(function: Callable[..., Any], model: Backbone, *arguments: Any) -> np.ndarray:
    cpu = jax.local_devices(backend="cpu")[0]
    return np.asarray(function(model, *jax.device_put(arguments, cpu)))


@partial(jax.jit, static_argnums=0)
def _log_probabilities(model: Backbone, params: Params, batch: Example) -> Any:
    """Of each row's answer."""
    logits: Any = model.apply({"params": params}, batch.tokens)
    rows = jnp.arange(_ROWS)
    return jax.nn.log_softmax(logits[rows, batch.positions[:, 0]])[rows, batch.targets[:, 0]]


@partial(jax.jit, static_argnums=0)
def _gradient_norm(model: Backbone, params: Params, batch: Example) -> Any:
    gradient = jax.grad(lambda weights: _log_probabilities(model, weights, batch).mean())(params)
    return optax.tree.norm(gradient)
