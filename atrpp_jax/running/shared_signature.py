"""One trial's signature, computed by every host of a job at once.

Each host runs the same measurement, on the same pairs. Whenever that asks for a patch, a host
patches its own share of the pairs, and all exchange their results. Host 0 stores the signature.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from atrpp_jax.errors import InterruptionError
from atrpp_jax.interventions.pairs import Masks, Pairs, Patched
from atrpp_jax.interventions.signature.measurement import LayerPatcher
from atrpp_jax.interventions.sites import expand_sites
from atrpp_jax.models import costs
from atrpp_jax.running import hosts
from atrpp_jax.running.analyses import Analyses
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.running.trial import TrialRun
from atrpp_jax.storage import DamageError


class _FailedOnAHostError(Exception):
    """Every host raises it at the same patch, so none is left waiting."""


def share_signature(trial: Trial, run: TrialRun | None, should_stop: Callable[[], bool]) -> None:
    """Every host must call this. Host 0 gives the trial's `run`, if it has work left.

    If anything fails, nothing is stored. Host 0 then tries alone, and reports the error.
    """
    task, model, _ = trial.assembly
    params = None
    with contextlib.suppress(DamageError):
        if run and run.needs_signature:
            params = run.params
    if not hosts.on_any_host(params is not None):
        return
    if params is None:
        params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), costs.parameter_shapes(model))
    params = jax.tree.map(np.asarray, multihost_utils.broadcast_one_to_all(params))

    analyses = Analyses(task, model, params, f"{trial.name} seed {trial.seed}")
    measured = None
    try:
        sites = expand_sites(model, trial.signature.sites)
        measured = analyses.signature(
            trial.signature, sites, lambda patcher: _over_hosts(patcher, should_stop)
        )
    except _FailedOnAHostError:
        return
    except Exception as error:
        if isinstance(error, InterruptionError | OSError) or hosts.is_from_a_lost_host(error):
            raise
    with contextlib.suppress(_FailedOnAHostError):
        _agree_to_go_on(measured is None, should_stop)  # The others may be at their next patch.
        if run and measured:
            run.store_signature(*measured)


def _agree_to_go_on(has_failed: bool, should_stop: Callable[[], bool]) -> None:
    if hosts.on_any_host(should_stop()):
        raise InterruptionError
    if hosts.on_any_host(has_failed):
        raise _FailedOnAHostError


def _over_hosts(patcher: LayerPatcher, should_stop: Callable[[], bool]) -> LayerPatcher:
    def patch(pairs: Pairs, site: str, masks: Masks) -> Patched:
        count = len(masks)
        share = -(-count // jax.process_count())
        # All shares are of one size. Past the end, the last pair stands in.
        rows = np.minimum(jax.process_index() * share + np.arange(share), count - 1)
        result: Any = None
        with contextlib.suppress(Exception):
            result = patcher.patch(Pairs(*(field[rows] for field in pairs)), site, masks[rows])
        _agree_to_go_on(result is None, should_stop)
        gathered = multihost_utils.process_allgather(result, tiled=True)
        return Patched(*(np.array(field[:count]) for field in gathered))

    return patcher._replace(patch=patch)
