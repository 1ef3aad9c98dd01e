"""Turns a leaderboard entry of format 1 into one of format 2, with configs in today's terms."""

from __future__ import annotations

import copy
from typing import Any

from atrpp_jax.storage import migrate, migrate_models, migrate_tasks


def entry(stored: dict[str, Any]) -> dict[str, Any]:
    """A copy in format 2, or the entry itself if it is of another format than 1."""
    if stored["format_version"] != 1:
        return stored
    updated = {**copy.deepcopy(stored), "format_version": 2}
    is_of_frontiers = updated["protocol"]["name"] == "atrpp-frontier-1"
    parts = [updated[name] for name in ("load", "hop", "easy")] if is_of_frontiers else [updated]
    for part in parts:
        own_mixers = migrate.own_mixers(part["config"]["model"])
        record = {"versions": part["versions"], "own_mixers": own_mixers}
        migrate_models.update(part["config"], record)
        migrate_tasks.update(part["config"], record)
    return updated
