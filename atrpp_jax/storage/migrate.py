"""Turns what an earlier format stored into today's, in memory. Only this knows those formats."""

from __future__ import annotations

from typing import Any

from atrpp_jax.storage import migrate_models, migrate_tasks


def trial(record: dict[str, Any]) -> dict[str, Any]:
    """A trial's record of format 1 or 2, as one of format 3."""
    migrate_models.update(record["config"], record)
    migrate_tasks.update(record["config"], record)
    return record
