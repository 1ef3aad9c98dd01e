"""Tells where a trial's accuracy is about the easy base task of a ladder, and not its rungs.

A ladder's splits are those of the task that it is built on. Nearly every model solves that one, so
its accuracy is no measure of the climb. Under `train.climb` the task is the top rung instead.
"""

from __future__ import annotations

from collections.abc import Iterable

from atrpp_jax.analysis.stored_trial import StoredTrial


def has_easy_base(stored: StoredTrial) -> bool:
    """Whether the trial has a ladder that goes on beyond its task's own size."""
    if not stored.ladder_unit:
        return False
    if stored.trial.task.source:  # The fields of a user's task do not tell how large it is.
        return True
    fields = stored.trial.task.options
    own_records = fields.get("max_nodes", fields["num_keys"])
    has_more_records = any(records > own_records for records in fields.get("rung_records", ()))
    has_more_hops = any(hops > max(fields["hops"]) for hops in fields.get("rung_hops", ()))
    return has_more_records or has_more_hops


def accuracy_label(label: str, trials: Iterable[StoredTrial]) -> str:
    """The label of an axis or a column, which names the base task if any trial has an easy one."""
    return f"{label} (ladder's base task)" if any(map(has_easy_base, trials)) else label
