"""Which variants compete with each other: those of one model, task, code and way of scoring."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any

from atrpp_jax import dotted
from atrpp_jax.analysis.naming import VERSION_FIELDS, by_variant, grouped, in_turn, unlike_muons
from atrpp_jax.analysis.ranking import ranked_variants
from atrpp_jax.analysis.stored_trial import STATE_SIZE, Seeds, StoredTrial


def best_of_each_model(trials: Iterable[StoredTrial]) -> list[list[list[StoredTrial]]]:
    """For each of the `contests` of each task, its ranked variants.

    The best model of each task comes first, then each task's second, and so on.
    """
    of_tasks = []
    for _, members in sorted(grouped(trials, lambda stored: stored.task_name).items()):
        places = {seeds[0].variant: place for place, seeds in enumerate(ranked_variants(members))}
        models = [ranked_variants(rivals) for _, rivals in contests(members, [])]
        of_tasks.append(sorted(models, key=lambda variants: places[variants[0][0].variant]))
    return in_turn(of_tasks)


def contests(
    trials: Seeds, by_fields: Sequence[str]
) -> list[tuple[dict[str, Any], list[StoredTrial]]]:
    """One task's trials in sets whose variants compete, each with the values that set it apart."""
    varied_in_task = dotted.varied([stored.fields for stored in trials])
    eval_fields = [field for field in varied_in_task if field.startswith("eval.")]
    muons = unlike_muons(trials)
    found = []
    for architecture in grouped(trials, lambda stored: stored.trial.name).values():
        varied = dotted.varied([stored.fields for stored in architecture])
        source_fields = [field for field in VERSION_FIELDS if field in varied]
        is_trained = any(stored.trial.train.steps for stored in architecture)
        fields = [*by_fields, *eval_fields, *source_fields, *(muons if is_trained else ())]
        rivals = collections.defaultdict(list)
        variants = list(by_variant(architecture).values())
        if STATE_SIZE in by_fields:
            variants.sort(key=lambda seeds: settings_of(seeds).get(STATE_SIZE, math.inf))
        for seeds in variants:
            settings = settings_of(seeds)
            values = tuple((field, settings[field]) for field in fields if field in settings)
            rivals[values].extend(seeds)
        found += [(dict(values), members) for values, members in rivals.items()]
    return found


def settings_of(seeds: Seeds) -> dict[str, Any]:
    """A variant's fields and state. Only its finished seeds know the contents of `eval.file`."""
    return {field: value for stored in seeds for field, value in stored.coordinates.items()}
